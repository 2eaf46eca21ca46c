//! The generic-proxy accesses to one block's shared memory that a later access could race with.

use std::ops::Range;

use super::clock::Moment;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Read,
    Write,
    Atomic,
}

impl Use {
    fn conflicts_with(self, other: Self) -> bool {
        self != other || self == Self::Write
    }
}

#[derive(Clone, Copy)]
pub struct Access {
    pub what: Use,
    pub moment: Moment,
}

/// An access, with a bit for each byte of a chunk where nothing has superseded it.
type Entry = (Access, u16);

/// By chunk of 16 bytes.
#[derive(Default)]
pub struct History(Vec<Vec<Entry>>);

/// The chunk of an aligned access of at most 16 bytes, and its bytes there.
fn locate(bytes: Range<usize>) -> (usize, u16) {
    (bytes.start / 16, (((1u32 << bytes.len()) - 1) << (bytes.start % 16)) as u16)
}

impl History {
    /// An earlier access that conflicts with this one, and that `is_ordered` rejects.
    #[inline]
    pub fn rival(
        &self,
        bytes: Range<usize>,
        what: Use,
        is_ordered: impl Fn(Moment) -> bool,
    ) -> Option<Access> {
        let (chunk, mask) = locate(bytes);
        let races = |(earlier, held): &&Entry| {
            what.conflicts_with(earlier.what) && held & mask != 0 && !is_ordered(earlier.moment)
        };
        self.0.get(chunk)?.iter().find(races).map(|&(earlier, _)| earlier)
    }

    /// A write supersedes all that came before it, and another access only its own warp's like it.
    #[inline]
    pub fn record(&mut self, bytes: Range<usize>, access: Access) {
        let (chunk, mask) = locate(bytes);
        if self.0.len() <= chunk {
            self.0.resize_with(chunk + 1, Vec::new);
        }
        let (entries, now) = (&mut self.0[chunk], access.moment);
        let mut mine = mask;
        entries.retain_mut(|(earlier, held)| {
            let is_alike = earlier.moment.warp == now.warp && earlier.what == access.what;
            let Moment { epoch, pc, .. } = earlier.moment;
            if is_alike && (epoch, pc) == (now.epoch, now.pc) {
                mine |= std::mem::take(held);
            } else if is_alike || access.what == Use::Write {
                *held &= !mask;
            }
            *held != 0
        });
        entries.push((access, mine));
    }

    /// For a chunk that the async proxy has overwritten.
    pub fn forget(&mut self, offset: usize) {
        if let Some(entries) = self.0.get_mut(offset / 16) {
            entries.clear();
        }
    }
}
