//! Which members of a message the scanner keeps.

/// The keys that lead from the top of a message to a member. `"[]"` stands for each element of an
/// array.
pub type Path = &'static [&'static str];

/// A watched member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field(pub(super) u8);

pub const JSONRPC: Field = Field(0);
pub const ID: Field = Field(1);
pub const METHOD: Field = Field(2);
pub const RESULT: Field = Field(3);
pub const ERROR: Field = Field(4);

/// Watched in every dialect, in the order of the constants above.
const COMMON: &[Path] = &[&["jsonrpc"], &["id"], &["method"], &["result"], &["error"]];

/// Sets of fields are bits of a `u64`, and the last two stand for a message and a batch.
const MAX_FIELDS: usize = 62;
pub(super) const MESSAGE: Field = Field(62);
pub(super) const BATCH: Field = Field(63);

impl Field {
    /// The field for the path at `index` of the list given to [`Fields::new`].
    pub const fn listed(index: u8) -> Self {
        Self(COMMON.len() as u8 + index)
    }

    pub(super) const fn bit(self) -> u64 {
        1 << self.0
    }
}

/// Declares a constant [`Field`] for each path, and `PATHS` to build [`Fields`] from.
macro_rules! watch {
    ($($name:ident = [$($key:literal),+];)+) => {
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        enum Listed { $($name),+ }
        $(const $name: $crate::wire::Field = $crate::wire::Field::listed(Listed::$name as u8);)+
        const PATHS: &[$crate::wire::Path] = &[$(&[$($key),+]),+];
    };
}
pub(crate) use watch;

/// The watched paths, as a tree that the scanner walks while it reads.
#[derive(Debug)]
pub struct Fields {
    nodes: Vec<Node>,
}

#[derive(Clone, Debug, Default)]
struct Node {
    members: Vec<(&'static [u8], Field)>,
    element: Option<Field>,
    /// Every field underneath this one.
    below: u64,
}

impl Fields {
    /// Watches the JSON-RPC members and `listed`, whose paths must differ from them and each other.
    pub fn new(listed: &[Path]) -> Self {
        let mut paths: Vec<Path> = [COMMON, listed].concat();
        let mut nodes = vec![Node::default(); usize::from(BATCH.0) + 1];
        nodes[usize::from(BATCH.0)].element = Some(MESSAGE);
        let mut index = 0;
        while let Some(&path) = paths.get(index) {
            assert!(index < MAX_FIELDS, "a dialect watches too many fields");
            let field = Field(index as u8);
            let mut parent = MESSAGE;
            for depth in 1..path.len() {
                let known = paths.iter().position(|other| *other == &path[..depth]);
                let position = known.unwrap_or_else(|| {
                    paths.push(&path[..depth]);
                    paths.len() - 1
                });
                parent = Field(position as u8);
                nodes[position].below |= field.bit();
            }
            let node = &mut nodes[usize::from(parent.0)];
            match path[path.len() - 1] {
                "[]" => node.element = Some(field),
                key => node.members.push((key.as_bytes(), field)),
            }
            index += 1;
        }
        Self { nodes }
    }

    #[inline]
    pub(super) fn member(&self, of: Field, key: &[u8]) -> Option<Field> {
        let members = &self.nodes[usize::from(of.0)].members;
        let may_be = |name: &[u8]| name.len() == key.len() && name.first() == key.first();
        members.iter().find(|&&(name, _)| may_be(name) && name == key).map(|&(_, field)| field)
    }

    pub(super) fn element(&self, of: Field) -> Option<Field> {
        self.nodes[usize::from(of.0)].element
    }

    pub(super) fn below(&self, of: Field) -> u64 {
        self.nodes[usize::from(of.0)].below
    }
}
