//! The form that validation reduces RoPE and appends to.

use super::{cpu, gpu};
use crate::cuda::queue::Queue;
use crate::op::Job;
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Error, Result, Settings, Tensor};

/// One warp holds a head.
pub(super) const MAX_HEAD_SIZE: usize = 1024;

/// A query, key or value. Tokens are its batch, and heads its rows.
#[derive(Clone, Copy, Debug)]
pub(super) struct TokenHeads {
    pub values: Matrices,
    pub shape: [usize; 3],
}

impl TokenHeads {
    pub fn checked(
        name: &'static str,
        tensor: &Tensor<'_>,
        device: Device,
        dtypes: &[DType],
    ) -> Result<Self> {
        check::input(name, tensor, device, dtypes)?;
        let values = Matrices::of(tensor);
        let (values, shape) = match *tensor.shape() {
            [tokens, size] => (
                Matrices { batch_stride: values.row_stride, row_stride: 0, ..values },
                [tokens, 1, size],
            ),
            _ => (values, check::sizes(name, tensor, "[tokens, heads, size] or [tokens, size]")?),
        };
        if shape[2] > MAX_HEAD_SIZE {
            let taken = format!("heads of up to {MAX_HEAD_SIZE}");
            return Err(Error::unsupported(
                tensor.name_or(name),
                taken,
                format!("heads of {}", shape[2]),
            ));
        }
        Ok(Self { values, shape })
    }
}

/// Scales that are worked out for each block of a head's values.
#[derive(Clone, Copy, Debug)]
pub(super) struct BlockScales {
    /// Of the first slot. Pages are as far apart as for the values, and have one head.
    pub address: u64,
    /// FP32 or E8M0.
    pub dtype: DType,
    pub slot_bytes: usize,
    pub block: usize,
    pub power_of_two: bool,
}

/// Where heads go.
#[derive(Clone, Copy, Debug)]
pub(super) struct Target {
    /// Its batch is the token, or in a cache the page.
    pub heads: Matrices,
    /// Only a cache has slots.
    pub slot_bytes: Option<usize>,
    pub inverse_scale: f32,
    pub scales: Option<BlockScales>,
}

impl From<TokenHeads> for Target {
    fn from(out: TokenHeads) -> Self {
        Self { heads: out.values, slot_bytes: None, inverse_scale: 1.0, scales: None }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Norm {
    pub weight: Matrices,
    pub eps: f32,
}

/// What becomes of a query, key or value.
#[derive(Clone, Copy, Debug)]
pub(super) struct Part {
    pub source: TokenHeads,
    pub norm: Option<Norm>,
    pub rotates: bool,
    pub target: Target,
}

impl Part {
    pub fn copy(source: TokenHeads, target: Target) -> Self {
        Self { source, norm: None, rotates: false, target }
    }

    pub fn heads(&self) -> usize {
        if self.size() == 0 { 0 } else { self.source.shape[1] }
    }

    pub fn size(&self) -> usize {
        self.source.shape[2]
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Rotation {
    pub table: Matrices,
    pub table_rows: usize,
    /// The values of a head that turn.
    pub size: usize,
    pub positions: Matrices,
    pub interleaved: bool,
    pub is_last: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Slots {
    pub indices: Matrices,
    pub page_size: usize,
    /// In the whole cache.
    pub count: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct RopeJob {
    pub tokens: usize,
    pub dtype: DType,
    /// The query, the key and the value.
    pub parts: [Option<Part>; 3],
    pub rotation: Option<Rotation>,
    pub slots: Option<Slots>,
    pub norm_offset: f32,
}

impl Job for RopeJob {
    fn is_empty(&self) -> bool {
        self.tokens == 0 || self.parts.iter().flatten().all(|part| part.heads() == 0)
    }

    unsafe fn cpu(&self, _: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { cpu::run(self) };
        Ok(())
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { gpu::plan(self, settings)?.enqueue(queue) }
    }
}
