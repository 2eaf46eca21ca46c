//! The one way by which work reaches a stream. It learns which buffers the work uses.

use std::cell::RefCell;
use std::mem;
use std::sync::Arc;

use super::allocation::{Allocation, Claim};
use super::graph;
use super::queue::Queue;
use crate::tensor::origin::{self, Owner};
use crate::{Error, Result, Settings, Stream};

/// More than any operation has, so that only a thread's first call allocates the list.
const USUAL_BUFFERS: usize = 32;

/// Buffers, each once, and whether they are written.
#[derive(Default)]
pub(super) struct Uses(Vec<(Arc<Allocation>, bool)>);

thread_local!(static NOTED: RefCell<Uses> = const { RefCell::new(Uses(Vec::new())) });

impl Owner for Arc<Allocation> {
    fn note_use(&self, writes: bool) {
        // The list is gone while the thread ends.
        if NOTED.try_with(|uses| uses.borrow_mut().add(self, writes)).is_err() {
            self.note_escape();
            origin::note_foreign();
        }
    }

    fn note_escape(&self) {
        self.add_user(None);
    }
}

impl Uses {
    fn add(&mut self, allocation: &Arc<Allocation>, writes: bool) {
        match self.0.iter_mut().rfind(|(known, _)| Arc::ptr_eq(known, allocation)) {
            Some((_, is_written)) => *is_written |= writes,
            None => {
                self.0.reserve(USUAL_BUFFERS.saturating_sub(self.0.len()));
                self.0.push((allocation.clone(), writes));
            }
        }
    }

    pub fn extend(&mut self, other: &Self) {
        other.0.iter().for_each(|(allocation, writes)| self.add(allocation, *writes));
    }

    pub fn add_user(&self, queue: &Queue) {
        self.0.iter().for_each(|(allocation, _)| allocation.add_user(Some(queue)));
    }

    /// Runs `work` on the host, unless another thread's would race with it. `write` is its claim on
    /// the buffers that it writes.
    pub fn claimed(&self, write: Claim, work: impl FnOnce() -> Result<()>) -> Result<()> {
        struct Claims<'u>(&'u [(Arc<Allocation>, bool)], Claim);
        impl Drop for Claims<'_> {
            fn drop(&mut self) {
                for (memory, writes) in self.0 {
                    memory.end_claim(if *writes { self.1 } else { Claim::Read });
                }
            }
        }
        let granted = self.0.iter().take_while(|(memory, writes)| {
            memory.try_claim(if *writes { write } else { Claim::Read })
        });
        let claims = Claims(&self.0[..granted.count()], write);
        if claims.0.len() < self.0.len() {
            let found = "one that a graph and another thread use at once, and one of them writes";
            return Err(Error::invalid("buffer", "memory that is not in use", found));
        }
        work()
    }
}

/// The thread's list, which goes back empty but with its capacity.
struct Noted(Uses);

impl Noted {
    fn take() -> Self {
        Self(NOTED.try_with(RefCell::take).unwrap_or_default())
    }
}

impl Drop for Noted {
    fn drop(&mut self) {
        self.0.0.clear();
        // A thread that is ending needs no list.
        let _ = NOTED.try_with(|noted| noted.replace(mem::take(&mut self.0)));
    }
}

impl Stream {
    /// Runs or captures the work that `validate` returns. That may follow only addresses that
    /// `validate` asked views or buffers for, and is given the queue, or none on the CPU.
    #[inline]
    pub(crate) fn submit<Work>(&self, validate: impl FnOnce() -> Result<Work>) -> Result<()>
    where
        Work: Fn(Option<&Queue>, Settings) -> Result<()> + Send + 'static,
    {
        let (work, has_foreign) = origin::watch(validate);
        let noted = Noted::take();
        match self.capture_in_progress() {
            Some(capture) => capture.add(self, work?, &noted.0, has_foreign),
            None => {
                let work = work?;
                self.run_now(&noted.0, || work(self.queue(), self.settings()))
            }
        }
    }

    /// As [`Stream::submit`], for `work` that no graph can hold.
    pub(crate) fn submit_once<Checked>(
        &self,
        action: &str,
        validate: impl FnOnce() -> Result<Checked>,
        work: impl FnOnce(Checked) -> Result<()>,
    ) -> Result<()> {
        self.refuse_capture(action)?;
        let (checked, noted) = (origin::watch(validate).0, Noted::take());
        let checked = checked?;
        self.run_now(&noted.0, || work(checked))
    }

    /// As [`Stream::submit`], for `work` on one buffer that no graph can hold.
    pub(super) fn submit_uncaptured(
        &self,
        action: &str,
        allocation: &Arc<Allocation>,
        writes: bool,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.refuse_capture(action)?;
        let mut noted = Noted::take();
        noted.0.add(allocation, writes);
        self.run_now(&noted.0, work)
    }

    #[inline]
    fn run_now(&self, uses: &Uses, work: impl FnOnce() -> Result<()>) -> Result<()> {
        graph::refuse_stray_work()?;
        match self.queue() {
            Some(queue) => {
                uses.add_user(queue);
                work()
            }
            None => uses.claimed(Claim::BorrowedWrite, work),
        }
    }
}
