//! A warp's registers: rows of 32 lanes of 32 bits. A 64-bit register takes two rows.
//!
//! Predicates, constants and special registers are rows too, so every operand is read one way.

use std::array::from_fn;

use crate::fault::{Result, ensure};
use crate::isa::Type;

pub type Slot = u32;
pub type Row = [u32; 32];
/// One value for each lane, extended to 64 bits as its type demands.
pub type Lanes = [u64; 32];

#[derive(Clone, Copy)]
pub struct Source {
    pub slot: Slot,
    pub ty: Type,
    pub negated: bool,
}

#[derive(Clone, Copy)]
pub struct Destination {
    pub slot: Slot,
    pub wide: bool,
}

/// The lanes in `mask`, lowest first.
pub fn lanes(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// The last wgmma groups that use a row.
#[derive(Clone, Copy, Default)]
struct Claim {
    written_by: u32,
    read_by: u32,
}

pub struct Registers {
    rows: Vec<Row>,
    claims: Vec<Claim>,
    newest_claim: u32,
    retired: u32,
}

impl Registers {
    pub fn poisoned(rows: usize) -> Self {
        let claims = vec![Claim::default(); rows];
        Self { rows: vec![[u32::MAX; 32]; rows], claims, newest_claim: 0, retired: 0 }
    }

    pub fn row(&self, slot: Slot) -> &Row {
        &self.rows[slot as usize]
    }

    pub fn row_mut(&mut self, slot: Slot) -> &mut Row {
        &mut self.rows[slot as usize]
    }

    pub fn set_row(&mut self, slot: Slot, mask: u32, values: &Row) {
        let row = self.row_mut(slot);
        if mask == u32::MAX {
            *row = *values;
        } else {
            lanes(mask).for_each(|lane| row[lane] = values[lane]);
        }
    }

    pub fn read(&self, source: Source) -> Lanes {
        let low = self.row(source.slot);
        match (source.ty.bits(), source.ty.is_signed()) {
            (32, false) => low.map(u64::from),
            (32, true) => low.map(|value| value as i32 as u64),
            (64, _) => {
                let high = self.row(source.slot + 1);
                from_fn(|lane| u64::from(high[lane]) << 32 | u64::from(low[lane]))
            }
            (1, _) => low.map(|value| u64::from((value & 1) ^ u32::from(source.negated))),
            _ => low.map(|value| source.ty.extend(value.into())),
        }
    }

    /// The lanes where a predicate holds.
    pub fn mask(&self, predicate: Source) -> u32 {
        let row = self.row(predicate.slot);
        let mask = (0..32).fold(0, |mask, lane| mask | (row[lane] & 1) << lane);
        if predicate.negated { !mask } else { mask }
    }

    pub fn write(&mut self, destination: Destination, mask: u32, values: &Lanes) {
        self.set_row(destination.slot, mask, &from_fn(|lane| values[lane] as u32));
        if destination.wide {
            self.set_row(destination.slot + 1, mask, &from_fn(|lane| (values[lane] >> 32) as u32));
        }
    }

    /// Reserves rows until wgmma group `group` retires.
    pub fn claim(&mut self, group: u32, reads: &[Slot], writes: &[Slot]) {
        self.newest_claim = self.newest_claim.max(group);
        for &slot in reads {
            let claim = &mut self.claims[slot as usize];
            claim.read_by = claim.read_by.max(group);
        }
        for &slot in writes {
            self.claims[slot as usize].written_by = group;
        }
    }

    pub fn release(&mut self, group: u32) {
        self.retired = self.retired.max(group);
    }

    pub fn retired(&self) -> u32 {
        self.retired
    }

    /// The group that a copy must wait for, if its source is still to be written.
    pub fn group_delaying_copy(&self, from: Slot, to: Slot) -> Option<u32> {
        let (from, to) = (self.claims[from as usize], self.claims[to as usize]);
        (from.written_by > self.retired).then(|| from.written_by.max(to.written_by).max(to.read_by))
    }

    #[inline]
    pub fn check_unclaimed(&self, reads: &[Slot], writes: &[Slot]) -> Result<()> {
        if self.newest_claim <= self.retired {
            return Ok(());
        }
        for &slot in reads.iter().chain(writes) {
            let free = self.claims[slot as usize].written_by <= self.retired;
            ensure!(free, Race, "an accumulator is touched before its wgmma was waited for");
        }
        for &slot in writes {
            let free = self.claims[slot as usize].read_by <= self.retired;
            ensure!(free, Race, "a fragment of A is overwritten before its wgmma was waited for");
        }
        Ok(())
    }
}
