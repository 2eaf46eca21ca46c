//! One portable GEMM kernel, and its source.

use crate::DType;
use crate::device::Resources;
use crate::jit::KernelSpec;
use crate::kernel::LINE_BYTES;
use crate::kernel::plain_map::PlainMap;
use crate::kernel::source::{Constants, Source, member_templates};
use crate::ops::gemm::tiled::problem::{Addend, Problem, Schedule};
use crate::ops::gemm::tiled::tiling::Tiling;

const MAX_STAGES: u32 = 8;
/// The most results of a warp that leave registers for FP8's partial sums beside them.
const MOST_SCALED_RESULTS: u32 = 64 * 32;

/// Everything that changes the code of `gemm/sm80/gemm.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortableKernel {
    pub(super) tiling: Tiling,
    /// The rectangle that one warp holds.
    pub(super) warp_rows: u32,
    pub(super) warp_cols: u32,
    schedule: Schedule,
    input: DType,
    output: DType,
    addend: Option<DType>,
    bias: Option<DType>,
    pub(crate) a_is_k_major: bool,
    pub(crate) b_is_k_major: bool,
    a_has_row_scales: bool,
    b_has_row_scales: bool,
    pub(super) stores_vectors: bool,
    pub(crate) stages: u32,
}

impl PortableKernel {
    /// The kernel for a tiling, or `None` if the problem or the device rules it out.
    pub(super) fn new(
        problem: &Problem,
        tiling: Tiling,
        warps_across: u32,
        resources: &Resources,
    ) -> Option<Self> {
        let (a, b) = problem.sides(tiling.is_swapped);
        let warp_rows = tiling.rows() * warps_across / (4 * tiling.warpgroups);
        let warp_cols = tiling.cols / warps_across;
        let mut kernel = Self {
            tiling,
            warp_rows,
            warp_cols,
            schedule: problem.schedule,
            input: problem.input,
            output: problem.output,
            addend: match problem.addend {
                Addend::None => None,
                Addend::Output => Some(problem.output),
                Addend::Other(dtype) => Some(dtype),
            },
            bias: problem.bias,
            a_is_k_major: a.is_k_major,
            b_is_k_major: b.is_k_major,
            a_has_row_scales: a.has_row_scales,
            b_has_row_scales: b.has_row_scales,
            stores_vectors: b.has_output_lines
                && (problem.output == DType::F32 || warp_cols.is_multiple_of(32)),
            stages: 0,
        };
        let budget = resources.shared_bytes_for_each(tiling.blocks_per_sm());
        kernel.stages = (budget / kernel.stage_bytes()).min(MAX_STAGES);
        let spills = kernel.is_scaled() && warp_rows * warp_cols > MOST_SCALED_RESULTS;
        let has_whole_boxes = b.is_k_major || tiling.cols.is_multiple_of(64);
        (kernel.stages >= 2 && has_whole_boxes && !spills && !problem.is_gated).then_some(kernel)
    }

    fn is_scaled(&self) -> bool {
        self.input == DType::E4M3
    }

    pub(crate) fn threads(&self) -> u32 {
        self.tiling.warpgroups * 128
    }

    fn stage_bytes(&self) -> u32 {
        let line_bytes = LINE_BYTES + if self.is_scaled() { 4 } else { 0 };
        ((self.tiling.rows() + self.tiling.cols) * line_bytes).next_multiple_of(LINE_BYTES)
    }

    pub(crate) fn way_of_storing(&self) -> &'static str {
        if self.stores_vectors {
            "stored from registers, in vectors"
        } else {
            "stored from registers"
        }
    }
}

impl KernelSpec for PortableKernel {
    fn name(&self) -> String {
        let Self { input, output, tiling, .. } = self;
        format!("ferrogemm_portable_{}_{input}_{output}_{tiling}", self.schedule.kind_of_kernel())
    }

    fn shared_bytes(&self) -> u32 {
        self.stages * self.stage_bytes()
    }

    fn source(&self) -> String {
        let (tiling, (schedule_header, schedule)) = (&self.tiling, self.schedule.header_and_type());
        let types = [
            ("Input", Some(self.input)),
            ("Output", Some(self.output)),
            ("Addend", self.addend),
            ("Bias", self.bias),
        ];
        let constants: &Constants<'_> = &[
            ("threads", &self.threads()),
            ("tile_rows", &tiling.rows()),
            ("tile_cols", &tiling.cols),
            ("warp_rows", &self.warp_rows),
            ("warp_cols", &self.warp_cols),
            ("stages", &self.stages),
            ("shared_bytes", &self.shared_bytes()),
            ("a_scale_span", &if self.a_has_row_scales { 1 } else { self.warp_rows }),
            ("b_scale_span", &if self.b_has_row_scales { 1 } else { self.warp_cols }),
            ("is_swapped", &tiling.is_swapped),
            ("is_scaled", &self.is_scaled()),
            ("a_is_k_major", &self.a_is_k_major),
            ("b_is_k_major", &self.b_is_k_major),
            ("stores_vectors", &self.stores_vectors),
            // The schedules ask about what only Hopper can do.
            ("cluster_size", &1),
            ("k_splits", &1),
            ("shares_a", &false),
            ("shares_b", &false),
            ("adds_to_output", &false),
        ];
        let sum = if self.is_scaled() { "PromotedSum" } else { "DirectSum" };
        let members = member_templates(&[("Schedule", schedule), ("Sum", sum)]);
        self.schedule
            .declare_parameters(Source::new())
            .declare::<PlainMap>()
            .include(&format!("gemm/schedule/{schedule_header}"))
            .include("gemm/sm80/gemm")
            .config("Config", &types, constants, &members)
            .finish(&self.name(), self.threads(), tiling.blocks_per_sm(), "gemm<Config>")
    }
}
