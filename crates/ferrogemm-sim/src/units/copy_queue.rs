//! A thread's asynchronous copies, in the groups that `commit_group` and `wait_group` speak of.

use std::collections::VecDeque;

use crate::fault::Result;
use crate::memory::{GlobalMemory, SharedMemory};

pub struct CopyQueue<T> {
    /// Each copy with the number of its group.
    copies: VecDeque<(u64, T)>,
    committed: u64,
    issued: u64,
}

impl<T> Default for CopyQueue<T> {
    fn default() -> Self {
        Self { copies: VecDeque::new(), committed: 0, issued: 0 }
    }
}

impl<T> CopyQueue<T> {
    pub fn push(&mut self, copy: T) {
        self.copies.push_back((self.committed, copy));
        self.issued += 1;
    }

    pub fn commit(&mut self) {
        self.committed += 1;
    }

    /// How many copies were ever pushed.
    pub fn issued(&self) -> u64 {
        self.issued
    }

    /// How many queued copies a wait completes if it leaves the newest `groups` pending.
    pub fn due(&self, groups: u64) -> usize {
        self.copies.partition_point(|(group, _)| group + groups < self.committed)
    }

    /// How many queued copies are among the first `issued` ever pushed.
    pub fn among_first(&self, issued: u64) -> usize {
        self.copies.len().saturating_sub((self.issued - issued) as usize)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.copies.iter_mut().map(|(_, copy)| copy)
    }

    pub fn take(&mut self, count: usize) -> impl Iterator<Item = T> {
        self.copies.drain(..count).map(|(_, copy)| copy)
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = T> {
        self.take(self.copies.len())
    }
}

/// One `cp.async`.
pub struct SmallCopy {
    pub source: u64,
    pub source_bytes: usize,
    pub offset: usize,
    pub bytes: usize,
    pub pc: usize,
}

impl SmallCopy {
    pub fn land(self, global: &GlobalMemory, shared: &mut SharedMemory) -> Result<()> {
        let (data, rest) =
            shared.bytes_mut(self.offset, self.bytes)?.split_at_mut(self.source_bytes);
        if !data.is_empty() {
            data.copy_from_slice(global.bytes(self.source, self.source_bytes)?);
        }
        rest.fill(0);
        Ok(())
    }
}
