//! Hiding what looks like a credential in a peer's text, while keeping the text useful.

const MASK: &str = "[redacted]";
/// A shorter value, such as `true`, is not masked wherever it occurs.
const MIN_KNOWN: usize = 6;

/// How the tokens of well-known services begin.
const PREFIXES: &[&str] = &[
    "sk-",
    "sk_",
    "rk_",
    "pk_",
    "ghp_",
    "gho_",
    "ghu_",
    "ghs_",
    "ghr_",
    "github_pat_",
    "glpat-",
    "xox",
    "xapp-",
    "AKIA",
    "ASIA",
    "AIza",
    "ya29.",
    "eyJ",
    "hf_",
    "npm_",
    "pypi-",
    "ntn_",
    "whsec_",
];

/// How the names of credentials end, in lower case.
const NAME_ENDINGS: &[&str] = &[
    "token",
    "secret",
    "password",
    "passwd",
    "pass",
    "passphrase",
    "key",
    "auth",
    "authorization",
    "credential",
    "credentials",
    "cookie",
    "signature",
    "sig",
    "_pat",
    "_pwd",
    "dsn",
];

/// Whether a variable, option or key of this name is likely to hold a credential.
fn names_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    NAME_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// The values in a command line and an environment whose names mark them as credentials.
pub fn secrets_among(words: &[String], environment: impl Iterator<Item = (String, String)>) -> Vec<String> {
    let assigned = words.iter().filter_map(|word| word.split_once('='));
    let following = words
        .windows(2)
        .filter(|pair| pair[0].starts_with('-'))
        .map(|pair| (pair[0].as_str(), pair[1].as_str()));
    let named =
        assigned.chain(following).map(|(name, value)| (name.to_owned(), value.to_owned())).chain(environment);
    let marked = |name: &str| {
        names_secret(name)
            || name
                .split(['_', '-'])
                .any(|part| ["token", "secret", "password"].contains(&part.to_ascii_lowercase().as_str()))
    };
    let mut secrets: Vec<String> = named
        .filter(|(name, value)| marked(name) && value.len() >= MIN_KNOWN)
        .map(|(_, value)| value)
        .collect();
    // One may contain another.
    secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    secrets
}

/// Masks `known` secrets, tokens, the values of names like `password`, and passwords in URLs.
pub fn mask(text: &str, known: &[String]) -> String {
    let text = known.iter().fold(text.to_owned(), |text, secret| text.replace(secret, MASK));
    let mut out = String::with_capacity(text.len());
    let mut rest = text.as_str();
    while let Some(start) = rest.find(is_word_char) {
        out.push_str(&rest[..start]);
        rest = &rest[start..];
        let (word, after) = rest.split_at(rest.find(|c| !is_word_char(c)).unwrap_or(rest.len()));
        rest = after;
        push_word(word, &mut out);
        if let Some(secret) = secret_after(word, after) {
            out.push_str(&after[..secret.start]);
            out.push_str(MASK);
            rest = &after[secret.end..];
        }
    }
    out + rest
}

fn is_word_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-+/.".contains(c)
}

/// A word may be a token, or a path or dotted name with one in it.
fn push_word(word: &str, out: &mut String) {
    let bare = word.trim_end_matches('.');
    let is_base64 =
        bare.len() >= 40 && !bare.starts_with('/') && !bare.contains(['.', '_', '-']) && is_mixed(bare);
    if is_base64 || has_prefix(bare) {
        out.push_str(MASK);
        return out.push_str(&word[bare.len()..]);
    }
    for part in word.split_inclusive(['/', '.']) {
        let bare = part.trim_end_matches(['/', '.']);
        let is_hex = bare.len() >= 32 && bare.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
        let is_random = bare
            .split(['-', '_'])
            .any(|run| run.len() >= 20 && is_mixed(run) || run.len() >= 32 && has_digit(run))
            || bare.len() >= 32 && is_mixed(bare);
        out.push_str(if is_hex || is_random || has_prefix(bare) { MASK } else { bare });
        out.push_str(&part[bare.len()..]);
    }
}

fn has_prefix(word: &str) -> bool {
    // `npm_config_registry` has a prefix too, but no digit or capital.
    word.len() >= 16
        && word.contains(|c: char| c.is_ascii_digit() || c.is_ascii_uppercase())
        && PREFIXES.iter().any(|prefix| word.starts_with(prefix))
        || word.len() >= 24
            && PREFIXES.iter().any(|prefix| word.strip_prefix(prefix).is_some_and(|rest| !rest.contains('_')))
}

fn has_digit(text: &str) -> bool {
    text.contains(|c: char| c.is_ascii_digit())
}

fn is_mixed(text: &str) -> bool {
    has_digit(text)
        && text.contains(|c: char| c.is_ascii_lowercase())
        && text.contains(|c: char| c.is_ascii_uppercase())
}

/// Where in `after` lies a secret that `word` announces.
fn secret_after(word: &str, after: &str) -> Option<std::ops::Range<usize>> {
    if let Some(url) = after.strip_prefix("://") {
        let authority =
            &url[..url.find(|c: char| c.is_whitespace() || "/\"'".contains(c)).unwrap_or(url.len())];
        let user_info = &authority[..authority.rfind('@')?];
        return Some(3 + user_info.find(':').map_or(0, |colon| colon + 1)..3 + user_info.len());
    }
    let is_scheme = |word: &str| ["bearer", "basic"].iter().any(|scheme| word.eq_ignore_ascii_case(scheme));
    if !is_scheme(word) && !names_secret(word) {
        return None;
    }
    let value = after.trim_start_matches(['"', '\'', '\\', ' ', '\t', ':', '=', '>']);
    let gap = &after[..after.len() - value.len()];
    let quote = gap.chars().next_back().filter(|c| "\"'".contains(*c) && gap.contains([':', '=']));
    let ends =
        |c: char| quote.map_or(c.is_whitespace() || "\"',;&)}".contains(c), |quote| c == quote || c == '\n');
    let value = &value[..value.find(ends).unwrap_or(value.len())];
    // After a bare colon or space it may be prose, or the name of the setting that is missing.
    let is_name = value.chars().all(|c| c.is_ascii_uppercase() || c == '_');
    let is_prose =
        value.trim_end_matches(['.', ':', '!']).chars().all(|c| c.is_alphabetic()) && value.len() < 16;
    let announced = gap.contains(':') || is_scheme(word) || word.starts_with('-');
    let is_secret =
        gap.contains('=') || (quote.is_some() && !is_name) || (announced && !is_name && !is_prose);
    (is_secret && !value.is_empty() && !is_scheme(value) && !value.starts_with(MASK))
        .then_some(gap.len()..gap.len() + value.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_masked() {
        let token = |prefix: &str| format!("{prefix}{}", "a1B2".repeat(6));
        let cases = [
            ("bad key @.", token("sk-ant-api03-")),
            ("using @", token("ghp_")),
            ("using @", format!("ghp_{}", "a".repeat(36))),
            ("(@)", token("xoxb-12-")),
            ("id @", format!("AKIA{}", "Q".repeat(16))),
            ("jwt @ expired", format!("{}.{}.sig", token("eyJ"), token("eyJ"))),
            ("Authorization: Bearer @", "abc.def".into()),
            ("DB_PASSWORD=@ next", "horse".into()),
            (r#"{"apiKey": "@", "n": 1}"#, "two words".into()),
            ("password: @", "hunter2".into()),
            ("--api-key @ --verbose", "k3y".into()),
            ("postgres://app:@@db.local/x", "p4ss".into()),
            ("GET /v1?access_token=@&page=2", "abc".into()),
            ("https://hooks.example/services/T0/@ failed", token("")),
            ("hash @", "0f".repeat(20)),
            ("@\n", format!("{}/{}+x", token(""), token(""))),
        ];
        for (pattern, secret) in cases {
            assert_eq!(mask(&pattern.replacen('@', &secret, 1), &[]), pattern.replacen('@', MASK, 1));
        }
        assert_eq!(mask("cannot use tulip", &["tulip".into()]), "cannot use [redacted]");
    }

    #[test]
    fn explanations_are_kept() {
        let texts = [
            "Error: GITHUB_PERSONAL_ACCESS_TOKEN environment variable is not set",
            "KeyError: 'BRAVE_API_KEY'",
            "missing key: API_KEY",
            "token: expired. Basic setup failed, password required",
            "at Object.<anonymous> (/home/me/.npm/node_modules/@modelcontextprotocol/server-filesystem/dist/index.js:12:5)",
            "  File \"/usr/lib/python3.11/site-packages/pydantic_core/_pydantic_core.cpython-311-x86_64-linux-gnu.so\"",
            "see https://example.com/docs/setup and npm_config_registry, ünïcode ✓",
        ];
        for text in texts {
            assert_eq!(mask(text, &[]), text);
        }
    }
}
