//! FP32 scales as packed UE8M0 exponents.

mod cpu;
mod gpu;
pub(crate) mod sample;

use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratches;
use crate::format::PER_WORD;
use crate::kernel::narrow::narrow;
use crate::op::{Job, Operation, Output};
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Result, Settings, Stream, Tensor, TensorMut};

/// Packs FP32 scales `[rows, k]` or `[batch, rows, k]` into I32 words, four to a word along K with
/// the first in the lowest byte.
///
/// A power of two keeps its value. Zero and padding become code 0, and anything else becomes NaN
/// (0xFF), never a nearby number.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PackScales<'a> {
    scales: Tensor<'a>,
    grouping: Grouping,
    entries: Option<Tensor<'a>>,
    /// The rows that share a scale, and the rows in all.
    repeated: Option<[usize; 2]>,
}

/// How the entries of an I32 or I64 vector divide the scales. Negative entries count as zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    /// Not at all.
    None,
    /// An entry ends a group of rows, which starts where the one before ends, rounded up to
    /// `alignment`. Rows outside the groups become zeros.
    RowEnds {
        /// In rows.
        alignment: usize,
    },
    /// An entry is a group's K. Each group's scales follow the last one's and start a new word.
    /// Words after the last group become zeros.
    KSizes {
        /// The K of one scale.
        block: usize,
    },
    /// As `KSizes`, with entries that are ends as for `RowEnds`.
    KEnds {
        /// The K of one scale.
        block: usize,
        /// Along K.
        alignment: usize,
    },
}

impl<'a> PackScales<'a> {
    /// Packs every scale.
    pub fn new(scales: Tensor<'a>) -> Self {
        Self { scales, grouping: Grouping::None, entries: None, repeated: None }
    }

    /// Packs by groups, which are read on the device.
    pub fn grouped(self, grouping: Grouping, entries: Tensor<'a>) -> Self {
        Self { grouping, entries: Some(entries), ..self }
    }

    /// For blocks that are `height` rows high: gives each of an operand's `rows` its block's scales.
    pub fn repeated(self, height: usize, rows: usize) -> Self {
        Self { repeated: Some([height, rows]), ..self }
    }

    /// Fills `out`, in any strides. With groups along K, its last axis may have any length.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [out])
    }
}

impl Operation<1> for PackScales<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        let [batch, rows, k] = check::matrix_stack("scales", &self.scales)?;
        let shape = [batch, self.repeated.map_or(rows, |[_, rows]| rows), k.div_ceil(PER_WORD)];
        Ok([Output::new(DType::I32, &shape[3 - self.scales.shape().len()..])])
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        let (axis, block, alignment) = match self.grouping {
            Grouping::None => (GroupAxis::None, 1, None),
            Grouping::RowEnds { alignment } => (GroupAxis::Rows, 1, Some(alignment)),
            Grouping::KSizes { block } => (GroupAxis::K, block, None),
            Grouping::KEnds { block, alignment } => (GroupAxis::K, block, Some(alignment)),
        };
        check::alignment("gran_k", block)?;
        check::alignment("alignment", alignment.unwrap_or(1))?;
        check::input("scales", &self.scales, device, &[DType::F32])?;
        let [batch, blocks, k] = check::matrix_stack("scales", &self.scales)?;
        let first_axis = 3 - self.scales.shape().len();
        let [height, rows] = self.repeated.unwrap_or([1, blocks]);
        check::alignment("height", height)?;
        check::shape("scales", &self.scales, &[batch, rows.div_ceil(height), k][first_axis..])?;
        let mut groups = 0;
        if let Some(entries) = &self.entries {
            check::input("groups", entries, device, check::INDICES)?;
            [groups] = check::sizes("groups", entries, "[groups]")?;
        }
        check::output("out", out, device, &[DType::I32])?;
        let [.., any_words] = check::matrix_stack("out", out)?;
        let words = if axis == GroupAxis::K { any_words } else { k.div_ceil(PER_WORD) };
        check::shape("out", out, &[batch, rows, words][first_axis..])?;
        let inputs = [("scales", Some(&self.scales)), ("groups", self.entries.as_ref())];
        check::disjoint("out", out, &inputs)?;
        Ok(Packing {
            shape: [batch, words, rows],
            k,
            height,
            scales: Matrices::of(&self.scales).transposed(),
            out: Matrices::of(out).transposed(),
            entries: self.entries.as_ref().map(Matrices::of),
            groups,
            axis,
            block,
            alignment,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum GroupAxis {
    None,
    Rows,
    K,
}

/// A validated [`PackScales`], with K first, as packed scales usually lie in memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packing {
    /// Batch, words and rows.
    pub shape: [usize; 3],
    /// Scales in each row.
    pub k: usize,
    /// Rows of the output for each row of the scales.
    pub height: usize,
    pub scales: Matrices,
    pub out: Matrices,
    pub entries: Option<Matrices>,
    pub groups: usize,
    pub axis: GroupAxis,
    pub block: usize,
    /// Present if the entries are ends, not sizes.
    pub alignment: Option<usize>,
}

impl Job for Packing {
    fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    unsafe fn cpu(&self, _: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { cpu::run(self) };
        Ok(())
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        let (mut job, mut copy) = (*self, Scratches::<1>::new(queue));
        // SAFETY: passed on from the caller, and the copy is released in stream order.
        unsafe {
            if let Some(entries) = &mut job.entries {
                narrow(queue, settings, entries, [1, self.groups], |bytes| copy.allocate(bytes))?;
            }
            gpu::plan(&job, settings)?.enqueue(queue)
        }
    }
}
