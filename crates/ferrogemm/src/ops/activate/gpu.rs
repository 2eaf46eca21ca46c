//! The kernel of gated activations.

use super::{Activating, Betas};
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::elementwise::{TileGrid, TileShape};
use crate::kernel::source::Source;
use crate::kernel::strided::Strided;
use crate::kernel::{KernelCall, has_vectors};
use crate::{DType, Result, Settings};

const TILE: TileShape = TileShape { rows: 2, cols: 1024, chunk: 8, threads: 128, blocks_per_sm: 4 };

kernel_struct! {
    pub(crate) struct Parameters {
        gate: Strided,
        up: Strided,
        out: Strided,
        scales: Strided,
        grid: TileGrid,
        betas: Betas,
        limit: f32,
    }
}

/// A kernel of `activate/activate.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ActivationKernel {
    /// The name of its struct.
    activation: &'static str,
    input: DType,
    output: DType,
    scale: Option<DType>,
    clamps: bool,
    /// Whether every chunk is one aligned access.
    vectors: bool,
}

impl KernelSpec for ActivationKernel {
    fn name(&self) -> String {
        let scale = self.scale.map(|dtype| format!("_to_fp8_{dtype}")).unwrap_or_default();
        format!("ferrogemm_{}_{}{scale}", self.activation.to_lowercase(), self.input)
    }

    fn source(&self) -> String {
        let types =
            [("Input", Some(self.input)), ("Output", Some(self.output)), ("Scale", self.scale)];
        let constants = TILE.constants(&[("CLAMPS", &self.clamps), ("VECTORS", &self.vectors)]);
        let activation = format!("    using Activation = {};\n", self.activation);
        Source::new()
            .declare::<Parameters>()
            .include("activate/activations")
            .config("Config", &types, &constants, &activation)
            .include("activate/activate")
            .finish(&self.name(), TILE.threads, TILE.blocks_per_sm, "activate<Config>")
    }
}

pub(super) fn plan(
    job: &Activating,
    settings: Settings,
) -> Result<KernelCall<ActivationKernel, Parameters>> {
    let Activating { out, scales, .. } = *job;
    let kernel = ActivationKernel {
        activation: job.activation.type_name(),
        input: job.gate.dtype,
        output: out.dtype,
        scale: scales.map(|scales| scales.dtype),
        clamps: job.limit.is_some(),
        vectors: [job.gate, job.up, out].iter().all(|it| has_vectors(it, job.shape[2], TILE.chunk)),
    };
    let (grid, launch) = TILE.cover(job.shape, settings)?;
    let parameters = Parameters {
        gate: job.gate.into(),
        up: job.up.into(),
        out: out.into(),
        scales: scales.map(Strided::from).unwrap_or_default(),
        grid,
        betas: job.activation.betas().unwrap_or_default(),
        limit: job.limit.unwrap_or_default(),
    };
    Ok(KernelCall { kernel, launch, parameters })
}
