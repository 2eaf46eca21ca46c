//! Which streams' work comes before which, to tell whether a free could overtake a use.
//!
//! All work runs at once here, so memory that is freed too early would otherwise never show.

use std::collections::HashMap;

use crate::fault::{Result, ensure};

/// For each stream, how many of its steps are known to be over.
#[derive(Clone, Default)]
pub struct Progress(HashMap<usize, u64>);

impl Progress {
    fn include(&mut self, other: &Self) {
        for (&stream, &steps) in &other.0 {
            let known = self.0.entry(stream).or_default();
            *known = steps.max(*known);
        }
    }

    fn of(&self, stream: usize) -> u64 {
        self.0.get(&stream).copied().unwrap_or(0)
    }
}

#[derive(Default)]
pub struct StreamOrder {
    /// What each stream's next step comes after.
    streams: HashMap<usize, Progress>,
    /// What the host has waited for.
    host: Progress,
    /// The last step of each stream on each allocation.
    uses: HashMap<u64, Progress>,
}

impl StreamOrder {
    /// One more step on the stream, which uses these allocations.
    pub fn step(&mut self, stream: usize, allocations: impl IntoIterator<Item = u64>) {
        let step = self.streams.entry(stream).or_default().0.entry(stream).or_default();
        *step += 1;
        for start in allocations {
            self.uses.entry(start).or_default().0.insert(stream, *step);
        }
    }

    pub fn end_of(&self, stream: usize) -> Progress {
        self.streams.get(&stream).cloned().unwrap_or_default()
    }

    pub fn stream_waits(&mut self, stream: usize, until: &Progress) {
        self.streams.entry(stream).or_default().include(until);
    }

    pub fn host_waits(&mut self, until: &Progress) {
        self.host.include(until);
    }

    pub fn host_has_seen(&self, point: &Progress) -> bool {
        point.0.iter().all(|(&stream, &steps)| steps <= self.host.of(stream))
    }

    /// On a stream, or without one after a wait for the whole device.
    pub fn free(&mut self, start: u64, stream: Option<usize>) -> Result<()> {
        let uses = self.uses.remove(&start).unwrap_or_default();
        let Some(stream) = stream else {
            self.streams.values().for_each(|progress| self.host.include(progress));
            return Ok(());
        };
        let before = self.end_of(stream);
        for (&user, &step) in &uses.0 {
            ensure!(
                step <= before.of(user).max(self.host.of(user)),
                Race,
                "stream {stream} frees {start:#x}, which stream {user} may still be using"
            );
        }
        Ok(())
    }
}
