//! One Blackwell GEMM kernel: how it spends shared and tensor memory, and its source.

use crate::DType;
use crate::device::Resources;
use crate::jit::KernelSpec;
use crate::kernel::source::{Constants, Source, member_templates};
use crate::kernel::tcgen05::{TMEM_COLUMNS, TMEM_LANES, Tcgen05Mma, allocated_columns};
use crate::kernel::{BARRIER_BYTES, LINE_BYTES};
use crate::ops::gemm::tiled::epilogue::{Epilogue, common_power_of_two};
use crate::ops::gemm::tiled::problem::{Problem, Schedule, Side};
use crate::ops::gemm::tiled::tiling::{Cluster, Tiling};

const EPILOGUE_WARPS: u32 = 8;
const MAX_STAGES: u32 = 16;
const TILE_QUEUE_BYTES: u32 = 256;
/// What a word of scales for each of 128 rows takes of shared and of tensor memory.
const SQUARE_BYTES: u32 = 4 * TMEM_LANES;
const SQUARE_COLUMNS: u32 = 4;

/// Who applies the scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Scaling {
    None,
    /// The warps that hold the results, after each stage.
    Promoted,
    /// The tensor cores.
    Micro,
}

/// What the code knows of one operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Operand {
    element: DType,
    is_k_major: bool,
    /// The rows, and the values along K, that take the same scale.
    pub scale_span: u32,
    scale_depth: u32,
}

impl Operand {
    fn new(side: Side, input: DType, extent: u32) -> Self {
        let (element, scale_span, scale_depth) = match side.microscales {
            Some(scales) => (scales.element, scales.rows, scales.depth),
            None if side.has_row_scales => (input, 1, 128),
            None => (input, common_power_of_two(extent, 128), 128),
        };
        Self { element, is_k_major: side.is_k_major, scale_span, scale_depth }
    }
}

/// Everything that changes the code of `gemm/sm100/gemm.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlackwellKernel {
    pub(super) tiling: Tiling,
    schedule: Schedule,
    input: DType,
    output: DType,
    addend: Option<DType>,
    bias: Option<DType>,
    a: Operand,
    pub(super) b: Operand,
    pub(super) scaling: Scaling,
    pub(crate) epilogue: Epilogue,
    pub(crate) stages: u32,
    pub(super) accumulators: u32,
}

impl BlackwellKernel {
    /// The kernel for a tiling, or `None` if the problem or the device rules it out.
    pub(super) fn new(problem: &Problem, tiling: Tiling, resources: &Resources) -> Option<Self> {
        let (a, b) = problem.sides(tiling.is_swapped);
        let epilogue = Epilogue::new(problem, &tiling)?;
        let scaling = match problem.is_scaled() {
            _ if problem.is_microscaled() => Scaling::Micro,
            true => Scaling::Promoted,
            false => Scaling::None,
        };
        let mut kernel = Self {
            tiling,
            schedule: problem.schedule,
            input: problem.input,
            output: problem.output,
            addend: epilogue.addend(problem),
            bias: problem.bias,
            a: Operand::new(a, problem.input, tiling.rows()),
            b: Operand::new(b, problem.input, tiling.cols),
            scaling,
            epilogue,
            stages: 0,
            accumulators: 0,
        };

        // A second accumulator is worth more than a fifth stage's room for scales.
        let most = if scaling == Scaling::Promoted { 4 } else { 2 };
        kernel.accumulators = ((TMEM_COLUMNS - 4 * kernel.scale_columns()) / tiling.cols).min(most);
        let spare_columns = TMEM_COLUMNS - kernel.accumulators * tiling.cols;
        kernel.stages = (resources.shared_bytes.saturating_sub(kernel.fixed_bytes())
            / kernel.stage_bytes())
        .min(spare_columns.checked_div(kernel.scale_columns()).unwrap_or(MAX_STAGES))
        .min(MAX_STAGES);

        let box_step = if b.is_k_major { 16 } else { LINE_BYTES / problem.input.size() as u32 };
        (kernel.own_cols().is_multiple_of(box_step) && kernel.stages >= 2).then_some(kernel)
    }

    /// Blocks that one instruction spans.
    fn blocks(&self) -> u32 {
        if self.tiling.cluster == Cluster::SharedCols { 2 } else { 1 }
    }

    /// The columns whose operand one block holds.
    pub(crate) fn own_cols(&self) -> u32 {
        self.tiling.cols / self.blocks()
    }

    /// One more warpgroup schedules, loads and issues the products.
    pub(crate) fn threads(&self) -> u32 {
        (EPILOGUE_WARPS + 4) * 32
    }

    pub(crate) fn way_of_storing(&self) -> &'static str {
        self.epilogue.in_words()
    }

    /// How many times 128 rows take a word of hardware scales in one stage.
    pub(super) fn scale_squares(&self) -> u32 {
        let words = if self.input == DType::E2M1x2 { 2 } else { 1 };
        match self.scaling {
            Scaling::Micro => words * (1 + self.tiling.cols.div_ceil(TMEM_LANES)),
            Scaling::None | Scaling::Promoted => 0,
        }
    }

    fn scale_columns(&self) -> u32 {
        self.scale_squares() * SQUARE_COLUMNS
    }

    fn stage_bytes(&self) -> u32 {
        let floats = |extent: u32, of: Operand| (extent / of.scale_span * 4).next_multiple_of(16);
        let scale_bytes = match self.scaling {
            Scaling::Promoted => floats(TMEM_LANES, self.a) + floats(self.tiling.cols, self.b),
            Scaling::None | Scaling::Micro => self.scale_squares() * SQUARE_BYTES,
        };
        (TMEM_LANES + self.own_cols()) * LINE_BYTES + scale_bytes + 2 * BARRIER_BYTES
    }

    fn epilogue_bytes_per_warp(&self) -> u32 {
        self.epilogue.shared_bytes_per_warp(&self.tiling, self.output)
    }

    /// Besides the epilogue's and the accumulators' barriers, one ends the kernel and one slot holds
    /// the address of tensor memory.
    fn fixed_bytes(&self) -> u32 {
        EPILOGUE_WARPS * self.epilogue_bytes_per_warp()
            + TILE_QUEUE_BYTES
            + (EPILOGUE_WARPS + 2 * self.accumulators + 2) * BARRIER_BYTES
    }

    /// Registers for each thread that holds results and for each other, where the even split of
    /// 168 would not do.
    fn register_split(&self) -> (u32, u32) {
        match (self.scaling, self.tiling.cols) {
            (Scaling::Promoted, 129..) => (232, 40),
            (_, 193..) => (208, 88),
            _ => (0, 0),
        }
    }
}

impl KernelSpec for BlackwellKernel {
    fn name(&self) -> String {
        let Self { input, output, tiling, .. } = self;
        let name =
            |of: Operand| if of.element == DType::E2M1x2 { "e2m1" } else { of.element.name() };
        let inputs = match self.scaling {
            Scaling::Micro => format!("mx_{}_{}", name(self.a), name(self.b)),
            Scaling::None | Scaling::Promoted => input.to_string(),
        };
        format!("ferrogemm_blackwell_{}_{inputs}_{output}_{tiling}", self.schedule.kind_of_kernel())
    }

    fn shared_bytes(&self) -> u32 {
        self.fixed_bytes() + self.stages * self.stage_bytes()
    }

    fn source(&self) -> String {
        let Self { tiling, a, b, epilogue, scaling, .. } = *self;
        let mma = Tcgen05Mma {
            rows: TMEM_LANES * self.blocks(),
            elements: [a.element, b.element],
            is_k_major: [a.is_k_major, b.is_k_major],
            is_microscaled: scaling == Scaling::Micro,
            is_packed: self.input == DType::E2M1x2,
        };
        let columns = self.accumulators * tiling.cols + self.stages * self.scale_columns();
        let (consumer_registers, producer_registers) = self.register_split();
        let types = [
            ("Input", Some(self.input)),
            ("Output", Some(self.output)),
            ("Addend", self.addend),
            ("Bias", self.bias),
        ];
        let constants: &Constants<'_> = &[
            ("warpgroups", &tiling.warpgroups),
            ("row_steps", &tiling.row_steps),
            ("tile_rows", &tiling.rows()),
            ("tile_cols", &tiling.cols),
            ("a_line_bytes", &LINE_BYTES),
            ("b_line_bytes", &LINE_BYTES),
            ("b_lines", &1),
            ("slices", &1),
            ("cluster_size", &tiling.cluster.size()),
            ("k_splits", &tiling.cluster.k_splits()),
            ("stages", &self.stages),
            ("accumulators", &self.accumulators),
            ("tmem_columns", &allocated_columns(columns)),
            ("instruction_descriptor", &format!("{:#x}", mma.descriptor())),
            ("a_scale_span", &a.scale_span),
            ("b_scale_span", &b.scale_span),
            ("a_scale_depth", &a.scale_depth),
            ("b_scale_depth", &b.scale_depth),
            ("chunk_row_bytes", &epilogue.chunk_row_bytes()),
            ("epilogue_bytes_per_warp", &self.epilogue_bytes_per_warp()),
            ("shared_bytes", &self.shared_bytes()),
            ("consumer_registers", &consumer_registers),
            ("producer_registers", &producer_registers),
            ("is_compact", &false),
            ("is_swapped", &tiling.is_swapped),
            ("is_gated", &(epilogue == Epilogue::Gated)),
            ("is_promoted", &(scaling == Scaling::Promoted)),
            ("is_microscaled", &(scaling == Scaling::Micro)),
            ("a_is_k_major", &a.is_k_major),
            ("b_is_k_major", &b.is_k_major),
            ("shares_a", &false),
            ("shares_b", &(self.blocks() == 2)),
            ("piece_lines", &0),
            ("feeds_tokens", &false),
            ("draws_tickets", &false),
            ("prefetches_output", &false),
            ("adds_to_output", &epilogue.adds_to_output()),
        ];
        let (schedule_header, schedule) = self.schedule.header_and_type();
        let (epilogue_header, epilogue) = epilogue.header_and_type();
        let sum = if scaling == Scaling::Promoted { "StagewiseSum" } else { "WholeSum" };
        let members =
            member_templates(&[("Schedule", schedule), ("Sum", sum), ("Epilogue", epilogue)]);
        self.schedule
            .declare_parameters(Source::new())
            .include(&format!("gemm/epilogue/{epilogue_header}"))
            .include(&format!("gemm/schedule/{schedule_header}"))
            .include("gemm/sm100/gemm")
            .config("Config", &types, constants, &members)
            .finish(&self.name(), self.threads(), 1, "gemm<Config>")
    }
}
