//! The kernels around a layer's two products.

use super::layer::Layer;
use super::rows::RowFormat;
use super::steps::MoeStep;
use super::validate::MAX_LOCAL_EXPERTS;
use super::workspace::Workspace;
use crate::cuda::driver::Launch;
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::source::{Constants, Source};
use crate::kernel::strided::Strided;
use crate::kernel::{KernelCall, has_vectors};
use crate::ops::activate::Betas;
use crate::ops::gemm::Gating;
use crate::{Activation, DType, Format, Settings};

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
        bias: Strided,
        shared_weights: Strided,
        betas: Betas,
    }
}

/// A kernel under `kernels/moe/` that moves rows or places them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StepKernel {
    /// What it does.
    pub step: MoeStep,
    /// The type of the ids, if it sorts, if nothing has, or if it looks biases up.
    pub id: Option<DType>,
    /// The type of the tokens, of the gates and ups, or of the routing weights.
    pub input: Option<DType>,
    /// The type of the layer's output, if it combines.
    pub output: Option<DType>,
    /// Whether all rows are aligned and contiguous.
    pub has_vectors: bool,
    /// Whether it clamps gates and ups.
    pub clamps: bool,
    /// Whether an earlier kernel has given the slots their rows, if this one does not.
    pub is_sorted: bool,
    /// What it does beyond that.
    pub variant: Variant,
}

/// The parts in which one layer's step may differ from another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    /// The rows that it writes, or the results that it combines.
    pub rows: RowFormat,
    /// The name of the activation's struct, unless that is SwiGLU.
    pub activation: Option<&'static str>,
    pub is_gated: bool,
    pub is_interleaved: bool,
    pub bias: Option<DType>,
    /// The type of the routing weights if it activates, or of the shared expert's if it combines.
    pub weight: Option<DType>,
    pub adds_shared: bool,
}

impl Variant {
    /// That of block FP8 with SwiGLU.
    pub fn usual(step: MoeStep) -> Self {
        Self {
            rows: if step == MoeStep::Combine {
                RowFormat::Plain(DType::BF16)
            } else {
                RowFormat::Fp8
            },
            activation: None,
            is_gated: true,
            is_interleaved: false,
            bias: None,
            weight: None,
            adds_shared: false,
        }
    }

    /// The end of a kernel's name.
    fn words(&self) -> String {
        let words = [
            Some(
                self.rows.format().map_or(self.rows.element().to_string(), |rows| rows.to_string()),
            ),
            self.activation.map(str::to_lowercase),
            self.is_interleaved.then(|| "interleaved".into()),
            self.bias.map(|dtype| format!("bias_{dtype}")),
            self.adds_shared.then(|| "shared".into()),
            self.weight.map(|dtype| format!("weight_{dtype}")),
        ];
        words.into_iter().flatten().fold("_rows".into(), |name: String, word| name + "_" + &word)
    }
}

impl StepKernel {
    /// One with no types yet.
    pub fn new(step: MoeStep) -> Self {
        Self {
            step,
            id: None,
            input: None,
            output: None,
            has_vectors: true,
            clamps: false,
            is_sorted: true,
            variant: Variant::usual(step),
        }
    }

    fn sorts(&self) -> bool {
        matches!(self.step, MoeStep::Sort | MoeStep::SortAndGather)
    }

    fn is_usual(&self) -> bool {
        self.variant == Variant::usual(self.step)
    }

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
        let variant = if self.is_usual() { String::new() } else { self.variant.words() };
        types.fold(format!("ferrogemm_moe_{}", self.function()), |name, dtype| {
            format!("{name}_{dtype}")
        }) + &variant
            + if self.has_vectors { "" } else { "_strided" }
    }

    fn shared_bytes(&self) -> u32 {
        if self.sorts() { counter_bytes(MAX_LOCAL_EXPERTS) } else { 0 }
    }

    fn source(&self) -> String {
        let variant = &self.variant;
        let blocks_per_sm = match self.step {
            MoeStep::Sort => 1,
            _ if !self.has_vectors => 2,
            _ if !self.is_usual() => 5,
            MoeStep::Activate if self.input == Some(DType::BF16) => 10,
            _ => 8,
        };
        let types = [
            ("Id", self.id),
            ("Input", self.input),
            ("Output", self.output),
            ("Row", Some(variant.rows.element())),
            ("Scale", variant.rows.format().map(Format::scale)),
            ("Bias", variant.bias),
            ("Weight", variant.weight),
        ];
        let (threads, function) = (self.threads(), self.function());
        let constants: &Constants<'_> = &[
            ("THREADS", &threads),
            ("CHUNK", &Self::chunk(self.step)),
            ("VECTORS", &self.has_vectors),
            ("CLAMPS", &self.clamps),
            ("IS_SORTED", &self.is_sorted),
            ("IS_GATED", &variant.is_gated),
            ("IS_INTERLEAVED", &variant.is_interleaved),
            ("ADDS_SHARED", &variant.adds_shared),
        ];
        let activation = variant.activation.unwrap_or(Activation::SwiGlu.type_name());
        Source::new()
            .declare::<Parameters>()
            .include("activate/activations")
            .config("Config", &types, constants, &format!("    using Activation = {activation};\n"))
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
    let is_sorted = workspace.chain.is_sorted(layer);
    let mut kernel = StepKernel { is_sorted, ..StepKernel::new(step) };
    let (sorts, variant) = (kernel.sorts(), &mut Variant::usual(step));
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
        gating: layer.gating(),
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
            variant.rows = workspace.gathered.format;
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
            kernel.clamps = layer.limit.is_some();
            let activation = layer.activation;
            *variant = Variant {
                rows: workspace.activated.format,
                activation: (activation != Activation::SwiGlu).then(|| activation.type_name()),
                is_gated: activation.is_gated(),
                is_interleaved: layer.is_interleaved,
                weight: layer.weighs_input.then_some(layer.weights.dtype),
                ..*variant
            };
            if layer.weighs_input {
                parameters.factors = layer.weights.into();
            }
            parameters.betas = activation.betas().unwrap_or_default();
            parameters.source = workspace.projected.into();
            parameters.target = workspace.activated.values.into();
            parameters.target_scales = workspace.activated.scales.into();
            parameters.cols = layer.intermediate as u32;
            shared_out(layer.top_k * layer.intermediate)
        }
        MoeStep::Combine => {
            kernel.input = (!layer.weighs_input).then_some(layer.weights.dtype);
            kernel.output = Some(layer.out.dtype);
            variant.rows = RowFormat::Plain(workspace.results.dtype);
            if let Some(shared) = &layer.shared {
                (variant.adds_shared, variant.weight) = (true, shared.weights.map(|row| row.dtype));
                parameters.shared_weights = shared.weights.map(Strided::from).unwrap_or_default();
                parameters.slots.rows += layer.tokens as u32;
            }
            kernel.has_vectors = has_vectors(&layer.out, layer.hidden, chunk);
            parameters.source = workspace.results.into();
            parameters.factors = layer.weights.into();
            parameters.target = layer.out.into();
            shared_out(layer.hidden)
        }
    };
    let bias = match step {
        MoeStep::Activate => layer.gate_up.bias,
        MoeStep::Combine => layer.down.bias,
        _ => None,
    };
    if let Some(bias) = bias {
        (variant.bias, parameters.bias) = (Some(bias.dtype), bias.into());
        kernel.has_vectors &= has_vectors(&bias, parameters.cols as usize, chunk);
    }
    let reads_ids = sorts || !(is_sorted || layer.is_dense) || bias.is_some();
    (kernel.id, kernel.variant) = (reads_ids.then_some(layer.ids.dtype), *variant);
    let launch = Launch {
        grid: [blocks as u32, parts as u32, 1],
        threads: kernel.threads(),
        cluster: 1,
        shared_bytes: if sorts { counter_bytes(layer.experts) } else { 0 },
        dependent: settings.dependent_launch,
    };
    KernelCall { kernel, launch, parameters }
}
