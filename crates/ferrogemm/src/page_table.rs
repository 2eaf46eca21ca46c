//! Which pages of a cache hold each sequence's keys.

use std::ops::Range;

use crate::cpu::element;
use crate::tensor::{Matrices, check};
use crate::{Device, Error, Result, Tensor};

/// The pages and the length of each sequence in a paged cache.
///
/// Its tensors are `i32` or `i64`, on the cache's device. The host never reads them, so a captured
/// graph replays with new contents. Page numbers are clamped to the cache, and lengths to the
/// pages that are listed.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PageTable<'a> {
    pages: Tensor<'a>,
    offsets: Option<Tensor<'a>>,
    lengths: Option<Tensor<'a>>,
}

impl<'a> PageTable<'a> {
    /// Row `b` of `block_table` lists the pages of sequence `b`, which has `lengths[b]` keys.
    pub fn dense(block_table: Tensor<'a>, lengths: Tensor<'a>) -> Self {
        Self { pages: block_table, offsets: None, lengths: Some(lengths) }
    }

    /// Sequence `b` has the `pages` from `offsets[b]` up to `offsets[b + 1]`. The last of them holds
    /// `last_page_lengths[b]` keys, or without those is full.
    pub fn csr(
        offsets: Tensor<'a>,
        pages: Tensor<'a>,
        last_page_lengths: Option<Tensor<'a>>,
    ) -> Self {
        Self { pages, offsets: Some(offsets), lengths: last_page_lengths }
    }

    /// Its tensors, under the names that errors give them.
    pub(crate) fn tensors(&self) -> [(&'static str, Option<&Tensor<'a>>); 3] {
        let [pages, lengths] = match self.offsets {
            None => ["block_table", "lengths"],
            Some(_) => ["pages", "last_page_lengths"],
        };
        let offsets = ("page_offsets", self.offsets.as_ref());
        [(pages, Some(&self.pages)), offsets, (lengths, self.lengths.as_ref())]
    }

    /// The pages that one sequence can have. It means nothing for shapes that are refused.
    pub(crate) fn listed(&self) -> usize {
        self.pages.shape().last().copied().unwrap_or(0)
    }

    /// For so many sequences in a cache of `count` pages that each hold `size` keys.
    pub(crate) fn validate(
        &self,
        sequences: usize,
        sizes: [usize; 2],
        device: Device,
    ) -> Result<Pages> {
        self.validate_by_step(sequences, None, sizes, device).map(|(pages, _)| pages)
    }

    /// The same, where a dense table may have a length for each of a sequence's `steps` queries.
    /// Also says whether it has.
    pub(crate) fn validate_by_step(
        &self,
        sequences: usize,
        steps: Option<usize>,
        [count, size]: [usize; 2],
        device: Device,
    ) -> Result<(Pages, bool)> {
        let tensors @ [(pages_name, _), (offsets_name, _), (lengths_name, _)] = self.tensors();
        for (name, tensor) in tensors {
            tensor.map_or(Ok(()), |tensor| check::input(name, tensor, device, check::INDICES))?;
        }
        let listed = match &self.offsets {
            None => {
                let [_, listed] = check::sizes(pages_name, &self.pages, "[sequences, pages]")?;
                check::shape(pages_name, &self.pages, &[sequences, listed])?;
                listed
            }
            Some(offsets) => {
                check::shape(offsets_name, offsets, &[sequences + 1])?;
                check::sizes::<1>(pages_name, &self.pages, "[listed pages]")?[0]
            }
        };
        let is_by_step = match (&self.lengths, steps.filter(|_| self.offsets.is_none())) {
            (Some(lengths), Some(steps)) if lengths.shape() != [sequences] => {
                if lengths.shape() != [sequences, steps] {
                    let expected = format!("shape [{sequences}] or [{sequences}, {steps}]");
                    return Err(check::wrong_shape(lengths_name, expected, lengths));
                }
                true
            }
            (Some(lengths), _) => {
                check::shape(lengths_name, lengths, &[sequences]).map(|()| false)?
            }
            (None, _) => false,
        };
        let lengths = self.lengths.as_ref().map(Matrices::of);
        if size == 0 {
            return Err(Error::invalid("cache", "pages of at least one key", "pages of none"));
        }
        let pages = Pages {
            table: Matrices::of(&self.pages),
            listed: if count == 0 { 0 } else { listed },
            offsets: self.offsets.as_ref().map(Matrices::of),
            lengths: lengths.map(|lengths| if is_by_step { lengths.transposed() } else { lengths }),
            size,
            count,
        };
        Ok((pages, is_by_step))
    }
}

/// A validated [`PageTable`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pages {
    /// A row for each sequence, or with `offsets` one that they share.
    pub table: Matrices,
    /// The entries of a row.
    pub listed: usize,
    pub offsets: Option<Matrices>,
    /// A column for each sequence, and perhaps a row for each step. With `offsets`, they are those
    /// of the last pages. Without lengths, every listed page is full.
    pub lengths: Option<Matrices>,
    /// The keys in a page, and the pages in the cache.
    pub size: usize,
    pub count: usize,
}

impl Pages {
    /// The most keys that one sequence can have.
    pub fn capacity(&self) -> usize {
        self.listed.saturating_mul(self.size).min(check::MAX_AXIS)
    }

    /// The same table from one of its sequences on, with the lengths of one step first.
    pub fn starting_at(&self, sequence: usize, step: usize) -> Self {
        let from =
            |all: Matrices, row, col| Matrices { address: all.address_of(0, row, col), ..all };
        Self {
            table: from(self.table, sequence, 0),
            offsets: self.offsets.map(|offsets| from(offsets, 0, sequence)),
            lengths: self.lengths.map(|lengths| from(lengths, step, sequence)),
            ..*self
        }
    }

    /// A sequence's first entry in its row of the table, and its number of keys.
    ///
    /// # Safety
    /// The table must be host memory, and have that sequence.
    pub unsafe fn extent(&self, sequence: usize) -> [usize; 2] {
        // SAFETY: passed on from the caller.
        let [first_entry, keys] = unsafe { self.unclamped_extent(sequence) };
        [first_entry, keys.min(self.capacity())]
    }

    /// The same, but a dense table's length may pass the [`Pages::capacity`].
    ///
    /// # Safety
    /// As for [`Pages::extent`].
    pub unsafe fn unclamped_extent(&self, sequence: usize) -> [usize; 2] {
        // SAFETY: passed on from the caller.
        let read = |row: &Matrices, index| unsafe { element::read_count(row, [0, index]) };
        let length = self.lengths.map_or(usize::MAX, |lengths| read(&lengths, sequence));
        let Some(offsets) = &self.offsets else { return [0, length] };
        let [start, end] = [0, 1].map(|next| read(offsets, sequence + next).min(self.listed));
        let keys = match (Range { start, end }).len() {
            0 => 0,
            pages => (pages - 1) * self.size + length.min(self.size),
        };
        [start, keys.min(check::MAX_AXIS)]
    }

    /// The page of a sequence's key, and its place in that page.
    ///
    /// # Safety
    /// As for [`Pages::extent`], which must have given `first_entry` and more keys than `key`.
    pub unsafe fn place(&self, sequence: usize, first_entry: usize, key: usize) -> [usize; 2] {
        // SAFETY: passed on from the caller.
        let page =
            unsafe { element::read_count(&self.table, [sequence, first_entry + key / self.size]) };
        [page.min(self.count - 1), key % self.size]
    }
}
