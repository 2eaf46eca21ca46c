//! A product without its addresses: all that planning depends on.

use super::microscales::{self, Microscales};
use super::tiling::Tiling;
use crate::device::{KernelPath, Resources};
use crate::format::{Factor, SCALE_BLOCK};
use crate::kernel::{LINE_BYTES, tma};
use crate::ops::gemm::feed::Feed;
use crate::ops::gemm::job::{GemmJob, Grouping, Groups, Product, RowForm};
use crate::tensor::Matrices;
use crate::{DType, Format};

/// A launch has fewer tiles than this.
pub(crate) const TILE_LIMIT: u32 = 1 << 28;

/// Behind the activation of so few tokens, blocks were not seen to crowd.
const MOST_UNCROWDED_TOKENS: usize = 2;
const FEW_LABELS: usize = 128;
/// The rows whose labels a block can read for each of its turns.
const WINDOWS: [u32; 2] = [128, 256];

/// One operand, as the kernel will find it after any repacking.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Side {
    /// M or N.
    pub len: u32,
    pub is_k_major: bool,
    /// False for scales that 128 rows share, and where there are none.
    pub has_row_scales: bool,
    /// Whether the scales are constant along K, and the kernel applies them once to each tile.
    pub scales_tile: bool,
    /// Whether TMA can store the output in lines that run along this side.
    pub has_output_lines: bool,
    pub microscales: Option<Microscales>,
}

/// What is added to the product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Addend {
    None,
    Output,
    Other(DType),
}

/// How four-bit weights become an operand of the tensor cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum WeightConversion {
    /// To 16 bits, or to E4M3, in the consumers' registers.
    W4a16,
    W4a8,
    /// To E4M3 in shared memory, once for many more tokens.
    Restated,
}

/// What yields the tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Schedule {
    Dense,
    /// The problem's batch and M are guesses: how many groups have rows, and how many each.
    RowGroups,
    /// The problem's K is a guess: the mean of the groups'.
    KGroups,
}

impl Schedule {
    /// The part of a kernel's name that says what it computes.
    pub fn kind_of_kernel(self) -> &'static str {
        match self {
            Self::Dense => "gemm",
            Self::RowGroups => "grouped_gemm",
            Self::KGroups => "k_grouped_gemm",
        }
    }

    /// Its file under `kernels/gemm/schedule/`, and its template there.
    pub fn header_and_type(self) -> (&'static str, &'static str) {
        match self {
            Self::Dense => ("dense", "DenseSchedule"),
            Self::RowGroups => ("row_groups", "RowGroupSchedule"),
            Self::KGroups => ("k_groups", "KGroupSchedule"),
        }
    }
}

/// Labels that Hopper's kernel reads itself. For any others, a launch lists their runs first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Labels {
    pub dtype: DType,
    /// What the groups are padded to. Without that, the labels are so few that every block reads all.
    pub alignment: Option<u32>,
}

impl Labels {
    fn of(job: &GemmJob) -> Option<Self> {
        let Grouping::Rows(groups @ Groups { form: RowForm::Labels, .. }) = &job.grouping else {
            return None;
        };
        let (m, dtype) = (job.product.m, groups.entries.dtype);
        if m <= FEW_LABELS || job.tokens.is_some() {
            return Some(Self { dtype, alignment: None });
        }
        // Dead windows between the groups would each take their turns.
        let is_sparse =
            groups.expected_total.saturating_add(job.product.batch * groups.zeros_alignment)
                < m / 2;
        let alignment = groups.zeros_alignment as u32;
        (WINDOWS.contains(&alignment) && !is_sparse)
            .then_some(Self { dtype, alignment: Some(alignment) })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Problem {
    pub schedule: Schedule,
    pub batch: u32,
    pub a: Side,
    pub b: Side,
    pub k: u32,
    pub input: DType,
    /// The format of weights that Hopper's kernel converts to the input type.
    pub four_bit_weights: Option<Format>,
    pub output: DType,
    pub addend: Addend,
    pub bias: Option<DType>,
    /// B stacks gates and ups, and the output is their quantized SwiGLU, half as wide.
    pub is_gated: bool,
    /// Whether each 128 of K is summed apart and added to an FP32 total.
    pub is_promoted: bool,
    pub feed: Option<Feed>,
    pub labels: Option<Labels>,
    /// Whether a group's rows change places from run to run, so that all tiles must sum in one order.
    pub is_shuffled: bool,
    /// Whether groups have a capacity each, so that only the hint says how many rows are live.
    pub is_masked: bool,
    /// Whether compact blocks would land in pairs on the first free multiprocessors, and leave others idle.
    pub may_crowd: bool,
}

/// Whether the tensor cores can read the operand as it lies, with M or N contiguous. Before
/// Blackwell only the 16-bit instructions can, and none can for FP4.
pub(crate) fn is_transposable(values: &Matrices, len: usize, k: usize, path: KernelPath) -> bool {
    (values.dtype.size() == 2 || (path == KernelPath::Blackwell && values.dtype != DType::E2M1x2))
        && !tma::is_addressable(values, len, k)
        && tma::is_addressable(&values.transposed(), k, len)
}

impl Problem {
    /// For a job whose operands the path's tensor cores take as they are.
    pub fn of(job: &GemmJob, resources: &Resources) -> Self {
        let path = resources.path;
        let product @ &Product { m, n, k, out, .. } = &job.product;
        let (input, [of_a, of_b]) = match microscales::describe(product, path) {
            Some((input, sides)) => (input, sides.map(Some)),
            None => (product.a.values.dtype, [None; 2]),
        };
        let four_bit_weights = microscales::four_bit_weights(product, path);
        // Nothing here may depend on M, or batch-invariant mode would not hold.
        let may_scale_tiles = path == KernelPath::Hopper
            && k > SCALE_BLOCK
            && job.gated.is_none()
            && !matches!(job.grouping, Grouping::K(_));
        let side = |factor: &Factor, len: usize, has_output_lines, microscales: Option<_>| Side {
            len: len as u32,
            is_k_major: !is_transposable(&factor.values, len, k, path),
            // A single row fits either kind, and this way shares its kernel with two rows.
            has_row_scales: factor
                .scales
                .is_some_and(|scales| scales.rows_per_scale() == 1 || len == 1),
            scales_tile: may_scale_tiles
                && factor.values.dtype == DType::E4M3
                && factor.scales.is_some_and(|scales| scales.entries.col_stride == 0),
            has_output_lines,
            microscales,
        };
        let mut a = side(&product.a, m, tma::is_storable(&out.transposed(), n, m), of_a);
        let mut b = side(&product.b, n, tma::is_storable(&out, m, n), of_b);
        let schedule = match &job.grouping {
            Grouping::None => Schedule::Dense,
            Grouping::Rows(groups) => {
                a.has_output_lines = false;
                if groups.form != RowForm::Counts {
                    // A group may start at any row, which neither a block of scales nor a box's lines can.
                    (a.has_row_scales, a.is_k_major) = (input == DType::E4M3, true);
                }
                Schedule::RowGroups
            }
            Grouping::K(split) => {
                a.is_k_major |= split.is_packed[0];
                b.is_k_major |= split.is_packed[1];
                Schedule::KGroups
            }
        };
        // Gates and ups come in two boxes, whose lines run along K.
        b.is_k_major |= job.gated.is_some();
        a.is_k_major |= four_bit_weights.is_some();
        let [batch, typical_m, _, typical_k] = job.typical_sizes().map(|size| size as u32);
        Self {
            schedule,
            batch,
            a: Side { len: typical_m, ..a },
            b,
            k: typical_k,
            input,
            four_bit_weights,
            output: out.dtype,
            addend: match product.c {
                None => Addend::None,
                Some(c) if c == out => Addend::Output,
                Some(c) => Addend::Other(c.dtype),
            },
            bias: product.bias.map(|bias| bias.dtype),
            is_gated: job.gated.is_some(),
            is_promoted: input == DType::E4M3
                && !(resources.may_skip_promotion && a.scales_tile && b.scales_tile),
            feed: job.tokens.map(|tokens| tokens.feed),
            is_shuffled: matches!(job.grouping, Grouping::Rows(Groups { is_shuffled: true, .. })),
            is_masked: matches!(job.grouping, Grouping::Rows(Groups { form: RowForm::Counts, .. })),
            may_crowd: job.follows_activation
                && product.m > MOST_UNCROWDED_TOKENS
                && input == DType::E4M3
                && !product.is_mixed(),
            labels: Labels::of(job).filter(|_| path == KernelPath::Hopper),
        }
    }

    /// The slices of K. Only a deep stage holds more than one.
    pub fn k_slices(&self) -> u32 {
        let values = self.slice_bytes()[0] / self.input.size() as u32;
        self.k.div_ceil(values * self.input.values_per_element() as u32)
    }

    /// The bytes that a row of `a`, and one of `b`, has in a slice of K. That is a line, or 128 values
    /// if the weights have four bits.
    pub fn slice_bytes(&self) -> [u32; 2] {
        match self.four_bit_weights {
            Some(_) => [LINE_BYTES * self.input.size() as u32, LINE_BYTES / 2],
            None => [LINE_BYTES; 2],
        }
    }

    /// The rows of one turn, if blocks go through the labels window by window.
    pub fn window_rows(&self, tiling: &Tiling) -> Option<u32> {
        let fitting = WINDOWS[usize::from(tiling.tokens_of_cluster() >= WINDOWS[1])];
        Some(self.labels?.alignment?.max(fitting))
    }

    pub fn is_microscaled(&self) -> bool {
        self.a.microscales.is_some()
    }

    pub fn has_four_bit_weights(&self) -> bool {
        self.four_bit_weights.is_some()
    }

    pub fn conversion(&self, tiling: &Tiling) -> Option<WeightConversion> {
        self.four_bit_weights.map(|_| match (tiling.is_swapped, self.is_scaled()) {
            (true, false) => WeightConversion::W4a16,
            (true, true) => WeightConversion::W4a8,
            (false, _) => WeightConversion::Restated,
        })
    }

    pub fn is_scaled(&self) -> bool {
        self.input == DType::E4M3
    }

    /// The problem with the M that its longest groups are likely to reach.
    pub fn with_longest_group(mut self) -> Self {
        if self.schedule == Schedule::RowGroups {
            self.a.len += (self.a.len / 4).min(64) + 2 * self.a.len.isqrt().min(4);
        }
        self
    }

    /// Turns of work for a cluster each, unless they are too many for one launch.
    pub fn cluster_tiles(&self, tiling: &Tiling) -> Option<u32> {
        let ((a, b), (rows, cols)) = (self.sides(tiling.is_swapped), tiling.cluster_extent());
        let per_matrix = a.len.div_ceil(rows).checked_mul(b.len.div_ceil(cols))?;
        per_matrix.checked_mul(self.batch).filter(|&tiles| tiles < TILE_LIMIT)
    }

    /// The cluster tiles and the blocks of a launch, unless the resources rule it out.
    pub fn tiles_and_blocks(&self, tiling: &Tiling, resources: &Resources) -> Option<(u32, u32)> {
        let fits = tiling.cluster.size() <= resources.largest_cluster;
        let tiles = self.cluster_tiles(tiling).filter(|_| fits)?;
        let room = tiling.resident_clusters(resources);
        // A block's inbox for partial sums serves one tile.
        let needed = if tiling.cluster.k_splits() > 1 { tiles } else { 1 };
        let splits_k = tiling.cluster.k_splits() > 1 || tiling.splits_tail;
        if room < needed || (splits_k && (self.is_shuffled || !resources.may_split_k)) {
            return None;
        }
        // Groups may turn out to have many more tiles than expected.
        let clusters = if self.schedule == Schedule::RowGroups || tiling.splits_tail {
            room
        } else {
            tiles.min(room)
        };
        Some((tiles, clusters * tiling.cluster.size()))
    }

    /// The sides that become the tile's rows and columns.
    pub fn sides(&self, is_swapped: bool) -> (Side, Side) {
        if is_swapped { (self.b, self.a) } else { (self.a, self.b) }
    }
}
