//! The name of a transport, from its command line.
//!
//! The name goes into metrics and logs, and arguments may be secrets. So a launcher's operand is used
//! only if every option before it is known. Otherwise the name is the launcher's.

const MAX_LENGTH: usize = 64;

struct Launcher {
    /// The program, and the subcommands that make it a launcher.
    starts: &'static [&'static str],
    /// Options that stand alone, separated by spaces.
    switches: &'static str,
    /// Options that take the next word.
    valued: &'static str,
    /// Its operand is a command, which may be a launcher in turn.
    runs_command: bool,
}

const LAUNCHERS: &[Launcher] = &[
    Launcher {
        starts: &["npx", "bunx", "pnpx", "npm exec", "pnpm dlx", "pnpm exec", "yarn dlx", "bun x"],
        switches: "-y --yes -q --quiet -s --silent --no --no-install --bun --offline --prefer-offline --prefer-online",
        valued: "-p --package --registry --cache --prefix",
        runs_command: true,
    },
    Launcher {
        starts: &["uvx", "uv tool run", "uv run", "pipx run", "poetry run"],
        switches: "-q --quiet -n --no-cache --refresh --isolated --offline --frozen --locked --no-sync --no-project --script -m --module",
        valued: "--from --with --with-requirements --with-editable -p --python --directory --project --index --index-url --extra --env-file --spec",
        runs_command: true,
    },
    Launcher {
        starts: &["deno run", "bun run", "node", "nodejs", "bun", "tsx", "ts-node"],
        switches: "-A --allow-all --allow-net --allow-read --allow-write --allow-env --no-warnings --enable-source-maps --experimental-strip-types",
        valued: "-r --require --import --loader --env-file",
        runs_command: false,
    },
    Launcher {
        starts: &["python", "ruby", "java", "dotnet", "sh", "bash"],
        switches: "-m -u -B -E -I -O -jar",
        valued: "-X -W",
        runs_command: false,
    },
    Launcher {
        starts: &["docker run", "podman run"],
        switches: "-i -t -it --interactive --rm --init --read-only -q --quiet",
        valued: "-e --env --env-file -v --volume --mount --name --network -p --publish -u --user -w --workdir --platform --pull -m --memory --entrypoint",
        runs_command: false,
    },
    Launcher { starts: &["env"], switches: "-i", valued: "-u -C", runs_command: true },
];

/// Checks a name that the user chose.
pub fn given(text: &str) -> Result<String, String> {
    let text = text.trim();
    if text.is_empty() || text.chars().count() > MAX_LENGTH || text.contains(char::is_control) {
        return Err(format!("a name has 1 to {MAX_LENGTH} characters, and no control characters"));
    }
    Ok(text.into())
}

pub fn of_command(words: &[String]) -> String {
    let Some((program, arguments)) = words.split_first() else { return "child".into() };
    let operand = LAUNCHERS.iter().find_map(|launcher| launcher.operand(program, arguments));
    match operand {
        Some((words, true)) => of_command(words),
        Some((words, false)) => tidy(&words[0]),
        None => tidy(program),
    }
}

impl Launcher {
    /// The words from its operand on, and whether they are a command.
    fn operand<'a>(&self, program: &str, arguments: &'a [String]) -> Option<(&'a [String], bool)> {
        let program = program.rsplit('/').next()?.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        let mut rest = self.starts.iter().find_map(|start| {
            let mut parts = start.split(' ');
            (parts.next() == Some(program)).then_some(())?;
            parts.try_fold(arguments, |rest, part| {
                self.skip_options(rest)?.split_first().filter(|(word, _)| *word == part).map(|(_, rest)| rest)
            })
        })?;
        rest = self.skip_options(rest)?;
        (!rest.is_empty()).then_some((rest, self.runs_command))
    }

    /// `None` at an unknown option, since the next word may be its value.
    fn skip_options<'a>(&self, mut words: &'a [String]) -> Option<&'a [String]> {
        while let Some(word) = words.first() {
            let listed = |list: &str| list.split(' ').any(|option| option == word);
            let assignment = word.split_once('=').is_some_and(|(name, value)| {
                word.starts_with('-') || !(value.starts_with('=') || name.ends_with(['<', '>', '~']))
            });
            words = match word {
                _ if assignment || word == "--" || listed(self.switches) => &words[1..],
                _ if listed(self.valued) => words.get(2..)?,
                _ if word.starts_with('-') => return None,
                _ => break,
            };
        }
        Some(words)
    }
}

/// Reduces a path, package, image or URL to a short name.
fn tidy(operand: &str) -> String {
    // A file's path may have spaces in it, but so may a whole command line given as one word.
    let is_file = std::path::Path::new(operand).is_file();
    let path = operand
        .split(|c: char| "=?#".contains(c) || (c.is_whitespace() && !is_file))
        .next()
        .unwrap_or_default();
    let path =
        path.split_once("://").map_or(path, |(_, rest)| rest.split_once('/').map_or("", |(_, path)| path));
    let mut parts = path.rsplit('/').filter(|part| !part.is_empty()).map(|part| {
        let part = part.trim_start_matches('@').trim_start_matches("npm:");
        let part = part.split(['@', ':', '[', '<', '>', '~']).next().unwrap_or_default();
        let extensions = ["js", "mjs", "cjs", "ts", "mts", "py", "rb", "jar", "dll", "sh", "git"];
        part.rsplit_once('.')
            .filter(|(_, extension)| extensions.contains(extension))
            .map_or(part, |(stem, _)| stem)
    });
    let last = parts.next().unwrap_or_default();
    let mut owner =
        || parts.find(|part| !["dist", "build", "src", "lib", "bin", "out", ".", ".."].contains(part));
    let name = match last {
        "index" | "main" | "cli" | "__main__" => owner().unwrap_or(last).to_owned(),
        "mcp" | "mcp-server" | "server" if operand.starts_with('@') => {
            format!("{}-{last}", owner().unwrap_or_default())
        }
        _ => last.to_owned(),
    };
    let name: String = name
        .chars()
        .take(MAX_LENGTH)
        .map(|c| if c.is_alphanumeric() || "._".contains(c) { c } else { '-' })
        .collect();
    if name.is_empty() { "child".into() } else { name }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sees_through_launchers_and_shows_nothing_else() {
        let cases = [
            ("/usr/local/bin/github-mcp-server stdio --token SECRET", "github-mcp-server"),
            ("npx -y @modelcontextprotocol/server-github@1.2.3 SECRET", "server-github"),
            ("npx @playwright/mcp@latest", "playwright-mcp"),
            ("npx --registry https://u:SECRET@r.example -y pkg", "pkg"),
            ("npx --unknown SECRET pkg", "npx"),
            ("npx -y tsx src/weather.ts", "weather"),
            ("uvx mcp-server-git==0.6 --repository x", "mcp-server-git"),
            ("uvx --from git+https://SECRET@host/o/repo tool", "tool"),
            ("uvx git+https://SECRET@host/o/repo.git", "repo"),
            ("uvx https://SECRET@host", "child"),
            ("uv --directory /srv/x run weather.py", "weather"),
            ("uv run python -m my_server", "my_server"),
            ("node x.js SECRET", "x"),
            ("node --max-old-space-size=99 /srv/notes/dist/index.js", "notes"),
            ("node -e SECRET", "node"),
            ("/usr/bin/python3.11 -u server.py", "server"),
            ("python3 -c SECRET", "python3"),
            ("docker run -i --rm -e TOKEN=SECRET ghcr.io/github/github-mcp-server:v1", "github-mcp-server"),
            ("env KEY=SECRET npx -y pkg", "pkg"),
            ("KEY=SECRET node", "KEY"),
            ("sh -c SECRET", "sh"),
            ("node", "node"),
        ];
        for (command, name) in cases {
            assert_eq!(
                of_command(&command.split(' ').map(String::from).collect::<Vec<_>>()),
                name,
                "{command}"
            );
        }
        assert_eq!(of_command(&["npx -y pkg --key a/SECRET".into()]), "npx");
    }
}
