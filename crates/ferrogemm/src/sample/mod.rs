//! Sample calls. Each operation has its own, and the self-test, the spill check and
//! `ferrogemm precompile` run them.

mod array;
mod rig;
mod search;

pub use array::{Array, decode, encode};
pub use rig::Rig;
pub(crate) use rig::{Quantized, draw};
pub use search::Search;

use crate::{Result, Stream};

/// A small, ragged call of one family of kernels.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// What reports call it.
    pub name: &'static str,
    /// How far a GPU may be from the CPU, relative to the largest result. Zero demands equal values.
    /// `None` marks kernels that are only to be compiled.
    pub tolerance: Option<f32>,
    call: fn(&mut Rig) -> Result<()>,
}

impl Sample {
    pub(crate) const fn exact(name: &'static str, call: fn(&mut Rig) -> Result<()>) -> Self {
        Self::within(0.0, name, call)
    }

    pub(crate) const fn within(
        tolerance: f32,
        name: &'static str,
        call: fn(&mut Rig) -> Result<()>,
    ) -> Self {
        Self { name, tolerance: Some(tolerance), call }
    }

    /// Further Hopper kernels that are short of registers, for the spill check alone.
    pub(crate) const fn compiled(name: &'static str, call: fn(&mut Rig) -> Result<()>) -> Self {
        Self { name, tolerance: None, call }
    }

    /// Makes the call on the stream's device, and returns all that it wrote.
    pub fn results(&self, stream: &Stream) -> Result<Vec<f32>> {
        let mut rig = Rig::new(stream);
        (self.call)(&mut rig)?;
        Ok(rig.into_results())
    }
}
