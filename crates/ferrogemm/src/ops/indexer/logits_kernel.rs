//! The shape of the logits kernel, and its source.

use super::job::StoreKind;
use super::parameters::logits::Parameters;
use crate::DType;
use crate::device::KernelPath;
use crate::jit::KernelSpec;
use crate::kernel::LINE_BYTES;
use crate::kernel::plain_map::PlainMap;
use crate::kernel::source::member_templates;
use crate::kernel::tcgen05::{TMEM_LANES, Tcgen05Mma, allocated_columns};
use crate::kernel::wgmma::Wgmma;

/// Keys in one product.
const SLAB_KEYS: u32 = 64;
/// Columns of one product. Its sums and weights then leave registers for three warpgroups.
const MMA_COLS: u32 = 128;
/// One tile's queries arrive while those of the tile before are in use.
const QUERY_SLOTS: u32 = 2;

/// How keys reach shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KeySource {
    /// From one matrix.
    Matrix,
    /// From pages, in boxes of this many keys.
    Boxes(u32),
    /// From pages that TMA cannot address.
    Words,
}

impl KeySource {
    /// The largest boxes that never cross the end of an aligned page.
    pub fn for_pages(page_size: usize) -> Self {
        match 1 << page_size.trailing_zeros().min(SLAB_KEYS.ilog2()) {
            keys @ 16.. => Self::Boxes(keys),
            _ => Self::Words,
        }
    }
}

/// What a model fixes about its logits.
#[derive(Clone, Copy, Debug)]
pub struct LogitsProblem {
    /// Heads of each query.
    pub heads: usize,
    /// Values in each head.
    pub head_size: usize,
    /// The queries of each sequence, unless that varies.
    pub steps: Option<usize>,
    /// Where the keys lie.
    pub source: KeySource,
    /// Whether their page table is CSR.
    pub is_csr: bool,
    /// The logits' type.
    pub output: DType,
    /// Whose instructions to use.
    pub path: KernelPath,
}

/// One logits kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LogitsKernel {
    /// Rounded up to the MMA's step along its columns.
    heads: u32,
    head_size: u32,
    source: KeySource,
    store: StoreKind,
    has_ids: bool,
    output: DType,
    /// Queries in one product.
    mma_rows: u32,
    /// Whether the warpgroups share their queries and differ in keys, or the reverse.
    splits_keys: bool,
    warpgroups: u32,
    stage_keys: u32,
    stages: u32,
    path: KernelPath,
}

impl LogitsKernel {
    /// The kernel for blocks of at most `shared_bytes`.
    pub fn new(problem: &LogitsProblem, shared_bytes: u32) -> Self {
        let heads = problem.heads.next_multiple_of(8) as u32;
        let most_rows = 1 << (MMA_COLS / heads).min(4).ilog2();
        let few_steps = problem.steps.filter(|&steps| steps <= most_rows as usize);
        let mma_rows = few_steps.map_or(most_rows, |steps| steps.next_power_of_two() as u32);
        let is_paged = problem.source != KeySource::Matrix;
        // Where memory sets the pace, about 70 KB in flight measure faster than more. Smaller
        // boxes need more stages for that, and to cover their more frequent look-ups.
        let has_whole_boxes =
            problem.source == KeySource::Boxes(SLAB_KEYS) && problem.head_size as u32 == LINE_BYTES;
        let (warpgroups, stages) = match mma_rows * heads {
            // Warps cannot hand registers to each other there, so a third warpgroup would spill.
            _ if problem.path == KernelPath::Portable => (2, 8),
            // Tensor memory holds two accumulators for each of two warpgroups.
            _ if problem.path == KernelPath::Blackwell => (2, 8),
            _ if few_steps.is_none() || !has_whole_boxes => (3, 12),
            ..=64 => (3, 9),
            _ => (2, 8),
        };
        let mut kernel = Self {
            heads,
            head_size: problem.head_size as u32,
            source: problem.source,
            store: match is_paged {
                false => StoreKind::Ranged,
                true if problem.is_csr => StoreKind::Csr,
                true => StoreKind::Paged,
            },
            has_ids: is_paged && problem.steps.is_none(),
            output: problem.output,
            mma_rows,
            splits_keys: few_steps.is_some(),
            warpgroups,
            // Prefill is short of issue slots, and two slabs share a stage's bookkeeping.
            stage_keys: match problem.path {
                KernelPath::Hopper if !is_paged => 2 * SLAB_KEYS,
                KernelPath::Hopper | KernelPath::Portable => SLAB_KEYS,
                KernelPath::Blackwell => TMEM_LANES,
            },
            stages,
            path: problem.path,
        };
        while kernel.shared_bytes() > shared_bytes && kernel.stages > kernel.warpgroups {
            kernel.stages -= if kernel.splits_keys { kernel.warpgroups } else { 1 };
        }
        kernel
    }

    pub(crate) fn is_portable(&self) -> bool {
        self.path == KernelPath::Portable
    }

    /// The accumulators in tensor memory: each warpgroup scores one while another is filled.
    fn accumulators(&self) -> u32 {
        if self.path == KernelPath::Blackwell { 2 * self.warpgroups } else { 0 }
    }

    pub(crate) fn padded_heads(&self) -> u32 {
        self.heads
    }

    pub(crate) fn tile_rows(&self) -> u32 {
        self.mma_rows * if self.splits_keys { 1 } else { self.warpgroups }
    }

    /// Keys in one copy, or zero if TMA has no part in them.
    pub(crate) fn box_keys(&self) -> u32 {
        match self.source {
            KeySource::Matrix => self.stage_keys,
            KeySource::Boxes(keys) => keys,
            KeySource::Words => 0,
        }
    }

    pub(crate) fn threads(&self) -> u32 {
        (self.warpgroups + 1) * 128
    }

    /// Registers of a consumer thread and of a producer, if they differ.
    fn register_split(&self) -> (u32, u32) {
        if self.warpgroups == 3 && self.mma_rows * self.heads > 64 { (152, 56) } else { (0, 0) }
    }
}

impl KernelSpec for LogitsKernel {
    fn name(&self) -> String {
        let keys = match self.source {
            KeySource::Matrix => "ranged".into(),
            KeySource::Boxes(keys) => format!("paged{keys}"),
            KeySource::Words => "gathered".into(),
        };
        let Self { heads, head_size, output, .. } = self;
        let (rows, ids) = (self.tile_rows(), if self.has_ids { "_ids" } else { "" });
        let csr = if self.store == StoreKind::Csr { "_csr" } else { "" };
        let path = match self.path {
            KernelPath::Portable => "portable_",
            KernelPath::Hopper => "",
            KernelPath::Blackwell => "blackwell_",
        };
        format!(
            "ferrogemm_{path}indexer_logits_{keys}{csr}{ids}_{rows}x{heads}x{head_size}_{output}"
        )
    }

    fn shared_bytes(&self) -> u32 {
        // Each key and each head has a line and a factor, and each place in a ring two barriers.
        let place = |lines: u32| lines * (LINE_BYTES + 4) + 16;
        let (tile, survey) = (32, (self.warpgroups * 4 + 1) * 8);
        let tensor_memory = if self.accumulators() > 0 { self.accumulators() * 16 + 8 } else { 0 };
        self.stages * place(self.stage_keys)
            + QUERY_SLOTS * (place(self.tile_rows() * self.heads) + tile)
            + survey
            + tensor_memory
    }

    fn source(&self) -> String {
        let loader = match self.source {
            KeySource::Matrix if self.is_portable() => "PlainMatrixLoader",
            KeySource::Boxes(_) if self.is_portable() => "PlainPageLoader",
            KeySource::Matrix => "MatrixLoader",
            KeySource::Boxes(_) => "PageLoader",
            KeySource::Words => "WordLoader",
        };
        let (consumer_registers, producer_registers) = self.register_split();
        let mma = Wgmma {
            input: DType::E4M3,
            cols: self.mma_rows * self.heads,
            a_in_registers: false,
            a_is_k_major: true,
            b_is_k_major: true,
        };
        let mut members = member_templates(&[("Loader", loader)]);
        if self.path == KernelPath::Hopper {
            members += &mma.member_function("mma");
        }
        let tcgen05_mma = Tcgen05Mma {
            rows: TMEM_LANES,
            elements: [DType::E4M3; 2],
            is_k_major: [true; 2],
            is_microscaled: false,
            is_packed: false,
        };
        let tmem_columns = self.accumulators() * allocated_columns(self.mma_rows * self.heads);
        self.store
            .source()
            .declare::<PlainMap>()
            .declare::<Parameters>()
            .include("indexer/logits")
            .config(
                "Config",
                &[("Output", Some(self.output))],
                &[
                    ("heads", &self.heads),
                    ("head_size", &self.head_size),
                    ("mma_rows", &self.mma_rows),
                    ("tile_rows", &self.tile_rows()),
                    ("warpgroups", &self.warpgroups),
                    ("threads", &self.threads()),
                    ("box_keys", &self.box_keys()),
                    ("stage_keys", &self.stage_keys),
                    ("stages", &self.stages),
                    ("query_slots", &QUERY_SLOTS),
                    ("shared_bytes", &self.shared_bytes()),
                    ("consumer_registers", &consumer_registers),
                    ("producer_registers", &producer_registers),
                    ("tmem_columns", &tmem_columns),
                    ("instruction_descriptor", &format!("{:#x}", tcgen05_mma.descriptor())),
                    ("is_paged", &(self.source != KeySource::Matrix)),
                    ("is_portable", &self.is_portable()),
                    ("has_ids", &self.has_ids),
                    ("splits_keys", &self.splits_keys),
                ],
                &members,
            )
            .finish(&self.name(), self.threads(), 1, "indexer_logits<Config>")
    }
}
