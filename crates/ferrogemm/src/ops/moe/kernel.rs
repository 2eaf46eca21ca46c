//! The kernels around a layer's two products.

use super::steps::MoeStep;
use super::workspace::{Chain, Workspace};
use super::{Layer, MAX_LOCAL_EXPERTS};
use crate::cuda::driver::Launch;
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::source::{Constants, Source};
use crate::kernel::strided::Strided;
use crate::kernel::{KernelCall, has_vectors};
use crate::ops::gemm::Gating;
use crate::{DType, Settings};

/// Up to here, every block of the gather can afford to count all slots itself.
pub(crate) const MAX_SLOTS_SORTED_IN_GATHER: usize = 1024;
const MAX_SORT_BLOCKS: usize = 64;

kernel_struct! {
    pub(crate) struct SlotTable {
        address: u64,
        row_tokens: u64,
        tokens: u32,
        top_k: u32,
        rows: u32,
        matrix_rows: u32,
    }
}

kernel_struct! {
    pub(crate) struct Sorting {
        ids: Strided,
        offsets: u64,
        first_expert: u32,
        experts: u32,
        alignment: u32,
        least_rows: u32,
    }
}

kernel_struct! {
    pub(crate) struct Parameters {
        slots: SlotTable,
        sorting: Sorting,
        source: Strided,
        /// What multiplies the source: the scales of FP8 tokens, or the routing weights.
        factors: Strided,
        target: Strided,
        target_scales: Strided,
        cols: u32,
        tokens_per_scale: u32,
        gating: Gating,
    }
}

/// A kernel under `kernels/moe/` that moves rows or places them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StepKernel {
    /// What it does.
    pub step: MoeStep,
    /// The type of the ids, if it sorts or nothing has.
    pub id: Option<DType>,
    /// The type of the tokens, of the gates and ups, or of the routing weights.
    pub input: Option<DType>,
    /// The type of the layer's output, if it combines.
    pub output: Option<DType>,
    /// Whether all rows are aligned and contiguous.
    pub has_vectors: bool,
    /// Whether it clamps gates and ups.
    pub clamps: bool,
}

impl StepKernel {
    fn threads(&self) -> u32 {
        if self.step == MoeStep::Sort { 1024 } else { 128 }
    }

    fn function(&self) -> &'static str {
        match self.step {
            MoeStep::Sort => "sort",
            MoeStep::Gather | MoeStep::SortAndGather => "gather",
            MoeStep::Activate => "activate",
            MoeStep::Combine => "combine",
        }
    }

    /// Neighbouring elements that a thread moves together.
    fn chunk(step: MoeStep) -> usize {
        if matches!(step, MoeStep::Gather | MoeStep::SortAndGather) { 16 } else { 8 }
    }
}

impl KernelSpec for StepKernel {
    fn name(&self) -> String {
        let types = [self.id, self.input, self.output].into_iter().flatten();
        types.fold(format!("ferrogemm_moe_{}", self.function()), |name, dtype| {
            format!("{name}_{dtype}")
        }) + if self.has_vectors { "" } else { "_strided" }
    }

    fn shared_bytes(&self) -> u32 {
        self.id
            .filter(|_| self.step != MoeStep::Combine)
            .map_or(0, |_| counter_bytes(MAX_LOCAL_EXPERTS))
    }

    fn source(&self) -> String {
        let blocks_per_sm = match self.step {
            MoeStep::Sort => 1,
            _ if !self.has_vectors => 2,
            MoeStep::Activate if self.input == Some(DType::BF16) => 10,
            _ => 8,
        };
        let types = [("Id", self.id), ("Input", self.input), ("Output", self.output)];
        let (threads, function) = (self.threads(), self.function());
        let constants: &Constants<'_> = &[
            ("THREADS", &threads),
            ("CHUNK", &Self::chunk(self.step)),
            ("VECTORS", &self.has_vectors),
            ("CLAMPS", &self.clamps),
        ];
        Source::new()
            .declare::<Parameters>()
            .config("Config", &types, constants, "")
            .include(&format!("moe/{function}"))
            .finish(&self.name(), threads, blocks_per_sm, &format!("{function}<Config>"))
    }
}

fn counter_bytes(experts: usize) -> u32 {
    (2 * (experts + 1) * size_of::<u32>()) as u32
}

/// One launch, for a layer that has tokens. Only [`MoeStep::Combine`] can do without slots.
pub(crate) fn step(
    layer: &Layer,
    workspace: &Workspace,
    step: MoeStep,
    sms: u32,
    settings: Settings,
) -> KernelCall<StepKernel, Parameters> {
    let (placement, chunk) = (&workspace.placement, StepKernel::chunk(step));
    let sorts = matches!(step, MoeStep::Sort | MoeStep::SortAndGather);
    let id = (sorts || workspace.chain == Chain::Short).then_some(layer.ids.dtype);
    let mut kernel =
        StepKernel { step, id, input: None, output: None, has_vectors: true, clamps: false };
    let mut parameters = Parameters {
        slots: SlotTable {
            address: workspace.slot_rows,
            row_tokens: workspace.row_tokens,
            tokens: layer.tokens as u32,
            top_k: layer.top_k as u32,
            rows: placement.rows as u32,
            matrix_rows: placement.matrix_rows as u32,
        },
        sorting: Sorting {
            ids: layer.ids.into(),
            offsets: workspace.offsets,
            first_expert: layer.first_expert as u32,
            experts: layer.experts as u32,
            alignment: placement.alignment as u32,
            least_rows: placement.least_rows as u32,
        },
        cols: layer.hidden as u32,
        gating: layer.gating,
        ..Parameters::default()
    };
    // With few tokens, several blocks share the elements of each.
    let per_block = kernel.threads() as usize * chunk;
    let room = (8 * sms as usize).div_ceil(layer.tokens);
    let shared_out = |elements: usize| [layer.tokens, elements.div_ceil(per_block).clamp(1, room)];
    let [blocks, parts] = match step {
        MoeStep::Sort => {
            [layer.slots().div_ceil(kernel.threads() as usize).min(MAX_SORT_BLOCKS), 1]
        }
        MoeStep::Gather | MoeStep::SortAndGather => {
            kernel.input = Some(layer.x.values.dtype);
            kernel.has_vectors = has_vectors(&layer.x.values, layer.hidden, chunk);
            parameters.source = layer.x.values.into();
            if let Some(scales) = layer.x.scales {
                parameters.factors = scales.entries.into();
                parameters.tokens_per_scale = scales.rows_per_scale() as u32;
            }
            parameters.target = workspace.gathered.values.into();
            parameters.target_scales = workspace.gathered.scales.into();
            [layer.tokens, 1]
        }
        MoeStep::Activate => {
            kernel.input = Some(workspace.projected.dtype);
            kernel.has_vectors = has_vectors(&workspace.projected, layer.intermediate, chunk);
            kernel.clamps = layer.gating.has_limit != 0;
            parameters.source = workspace.projected.into();
            parameters.target = workspace.activated.values.into();
            parameters.target_scales = workspace.activated.scales.into();
            parameters.cols = layer.intermediate as u32;
            shared_out(layer.top_k * layer.intermediate)
        }
        MoeStep::Combine => {
            (kernel.input, kernel.output) = (Some(layer.weights.dtype), Some(layer.out.dtype));
            kernel.has_vectors = has_vectors(&layer.out, layer.hidden, chunk);
            parameters.source = workspace.results.into();
            parameters.factors = layer.weights.into();
            parameters.target = layer.out.into();
            shared_out(layer.hidden)
        }
    };
    let launch = Launch {
        grid: [blocks as u32, parts as u32, 1],
        threads: kernel.threads(),
        cluster: 1,
        shared_bytes: if sorts { counter_bytes(layer.experts) } else { 0 },
        dependent: settings.dependent_launch,
    };
    KernelCall { kernel, launch, parameters }
}
