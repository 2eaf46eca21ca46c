//! Named barriers and the cluster barrier. Both count whole warps.

use crate::fault::{Result, ensure};

#[derive(Clone, Copy, Default)]
pub struct Barrier {
    /// How many times it has opened.
    pub generation: u64,
    pub arrived: usize,
    /// `None` waits for every warp that has not exited.
    pub expected: Option<usize>,
}

impl Barrier {
    /// Returns the generation that the warp arrived in.
    pub fn arrive(&mut self, expected: Option<usize>, live_warps: usize) -> Result<u64> {
        let threads = |warps: Option<usize>| 32 * warps.unwrap_or(live_warps);
        ensure!(
            self.arrived == 0 || threads(self.expected) == threads(expected),
            Undefined,
            "arrival for {} threads at a barrier that is gathering {}",
            threads(expected),
            threads(self.expected)
        );
        let generation = self.generation;
        self.expected = expected;
        self.arrived += 1;
        self.open_if_full(live_warps);
        Ok(generation)
    }

    pub fn open_if_full(&mut self, live_warps: usize) {
        if self.arrived >= self.expected.unwrap_or(live_warps).max(1) {
            self.generation += 1;
            self.arrived = 0;
        }
    }
}
