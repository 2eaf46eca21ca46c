//! One block's tensor memory: its cells, their allocation, and the order of accesses to them.

use std::ops::Range;

use crate::fault::{Result, bail, ensure, fault};
use crate::memory::read_value;

pub const LANES: usize = 128;
const COLUMNS: usize = 512;

/// The lane and the column of an address.
pub fn split_address(address: u64) -> (usize, usize) {
    (address as u32 as usize >> 16, address as usize & 0xffff)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Load,
    Store,
    Copy,
    Accumulator,
    Scales,
}

impl Use {
    fn writes(self) -> bool {
        !matches!(self, Self::Load | Self::Scales)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Load => "a tcgen05.ld",
            Self::Store => "a tcgen05.st",
            Self::Copy => "a tcgen05.cp",
            Self::Accumulator => "a tcgen05.mma",
            Self::Scales => "a tcgen05.mma's read of scales",
        }
    }

    /// Whether its end is seen through `tcgen05.wait`, and not through an mbarrier.
    fn is_waited_for(self) -> bool {
        matches!(self, Self::Load | Self::Store)
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Access {
    /// Counted across the cluster.
    pub thread: usize,
    pub what: Use,
    /// One bit for each 16 lanes.
    pub lane_groups: u8,
    pub columns: Range<usize>,
}

impl Access {
    pub fn warp(&self) -> usize {
        self.thread / 32
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        (self.what.writes() || other.what.writes())
            && self.lane_groups & other.lane_groups != 0
            && self.columns.start < other.columns.end
            && other.columns.start < self.columns.end
    }

    /// The pairs that the ISA promises to execute in the order of issue.
    fn is_pipelined_after(&self, earlier: &Self) -> bool {
        match (earlier.what, self.what) {
            (Use::Accumulator, Use::Accumulator) => self == earlier,
            (Use::Copy, Use::Scales) => self.thread == earlier.thread,
            _ => false,
        }
    }
}

/// All the accesses so far that are alike.
struct History {
    access: Access,
    in_flight: usize,
    /// When they became ordered before what other threads do, once they have.
    released_at: Option<u64>,
}

#[derive(Default)]
pub struct TensorMemory {
    /// By column, then lane. Empty until the first allocation.
    pub cells: Vec<[u32; LANES]>,
    allocations: Vec<Range<usize>>,
    latest_size: Option<usize>,
    pub has_relinquished: bool,
    /// How many allocations and deallocations have begun, which a peer waits to see.
    pub collective_calls: u64,
    histories: Vec<History>,
}

impl TensorMemory {
    /// Takes the highest free columns, so that a kernel cannot assume column 0.
    pub fn allocate(&mut self, count: usize) -> Result<usize> {
        let is_valid = count.is_power_of_two() && (32..=COLUMNS).contains(&count);
        ensure!(is_valid, Undefined, "an allocation of {count} columns of tensor memory");
        ensure!(!self.has_relinquished, Undefined, "tcgen05.alloc after the permit was given up");
        let shrinks = self.latest_size.replace(count).is_none_or(|earlier| count <= earlier);
        ensure!(shrinks, Undefined, "an allocation of tensor memory larger than an earlier one");
        let is_free = |first: &usize| {
            self.allocations.iter().all(|used| used.end <= *first || first + count <= used.start)
        };
        let first = (0..COLUMNS).step_by(count).rev().find(is_free).ok_or_else(|| {
            fault!(Deadlock, "tcgen05.alloc waits for {count} columns that its own block holds")
        })?;
        self.cells.resize(COLUMNS, [0; LANES]);
        self.cells[first..first + count].fill([u32::MAX; LANES]);
        self.allocations.push(first..first + count);
        Ok(first)
    }

    pub fn free(&mut self, columns: Range<usize>) -> Result<()> {
        let Some(at) = self.allocations.iter().position(|used| *used == columns) else {
            bail!(Undefined, "columns {columns:?} of tensor memory are not an allocation");
        };
        self.allocations.remove(at);
        let is_inside = |history: &History| columns.contains(&history.access.columns.start);
        if let Some(busy) = self.histories.iter().find(|old| is_inside(old) && old.in_flight > 0) {
            bail!(Race, "tensor memory is freed under {} in flight", busy.access.what.name());
        }
        self.histories.retain(|history| !is_inside(history));
        Ok(())
    }

    pub fn check_freed(&self) -> Result<()> {
        ensure!(self.allocations.is_empty(), Undefined, "the block exits and keeps tensor memory");
        Ok(())
    }

    /// `acquired_at` is when the warp last fenced, if fences are demanded.
    pub fn begin(&mut self, access: Access, acquired_at: Option<u64>) -> Result<()> {
        let (name, columns) = (access.what.name(), &access.columns);
        let is_allocated =
            |used: &Range<usize>| used.start <= columns.start && columns.end <= used.end;
        ensure!(
            self.allocations.iter().any(is_allocated),
            OutOfBounds,
            "{name} of columns {columns:?}; the block has allocated {:?}",
            self.allocations
        );
        for old in &self.histories {
            if !access.conflicts_with(&old.access) || access.is_pipelined_after(&old.access) {
                continue;
            }
            let lack = match (acquired_at, old.released_at) {
                _ if old.in_flight > 0 => "that is still in flight",
                _ if old.access.what.is_waited_for() && old.access.warp() == access.warp() => {
                    continue;
                }
                (Some(_), None) => "with no tcgen05.fence::before_thread_sync after it",
                (Some(acquired), Some(released)) if acquired < released => {
                    "with no tcgen05.fence::after_thread_sync since"
                }
                _ => continue,
            };
            bail!(Race, "{name} of columns {columns:?} meets {} {lack}", old.access.what.name());
        }
        match self.histories.iter_mut().find(|old| old.access == access) {
            Some(old) => (old.in_flight, old.released_at) = (old.in_flight + 1, None),
            None => self.histories.push(History { access, in_flight: 1, released_at: None }),
        }
        Ok(())
    }

    /// Ends work that a commit tracks, which needs no fence of its own.
    pub fn complete(&mut self, access: &Access, now: u64) {
        if let Some(old) = self.histories.iter_mut().find(|old| old.access == *access) {
            (old.in_flight, old.released_at) = (old.in_flight - 1, Some(now));
        }
    }

    fn of_warp(&mut self, warp: usize) -> impl Iterator<Item = &mut History> {
        self.histories.iter_mut().filter(move |old| old.access.warp() == warp)
    }

    pub fn wait(&mut self, warp: usize, what: Use) {
        self.of_warp(warp).filter(|old| old.access.what == what).for_each(|old| old.in_flight = 0);
    }

    pub fn release(&mut self, warp: usize, now: u64) {
        for old in self.of_warp(warp).filter(|old| old.in_flight == 0) {
            old.released_at.get_or_insert(now);
        }
    }

    /// Writes `rows` of equal length from `first_column` on, and repeats them down the lanes.
    pub fn fill(&mut self, first_column: usize, rows: usize, bytes: &[u8]) {
        let width = bytes.len() / rows / 4;
        for (at, column) in self.cells[first_column..][..width].iter_mut().enumerate() {
            for (lane, cell) in column.iter_mut().enumerate() {
                *cell = read_value(&bytes[4 * (lane % rows * width + at)..][..4]) as u32;
            }
        }
    }
}
