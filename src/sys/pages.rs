//! Memory straight from the kernel.

use std::io;
use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

/// Zeroed bytes that cost nothing until they are touched, and go back to the system when dropped.
#[derive(Debug)]
pub struct Pages(MmapMut);

impl Pages {
    pub fn new(length: usize) -> io::Result<Self> {
        MmapMut::map_anon(length).map(Self)
    }

    pub fn grow(&mut self, length: usize) -> io::Result<()> {
        super::os::grow_mapping(&mut self.0, length)
    }
}

impl Deref for Pages {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Pages {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl AsRef<[u8]> for Pages {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
