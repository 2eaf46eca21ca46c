//! The chunked kernels, and the sizes of what they pass through scratch memory.

use crate::DType;
use crate::cuda::tensor_map::TensorMap;
use crate::device::{KernelPath, Resources};
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::source::{Constants, Source};
use crate::kernel::wgmma::Wgmma;
use crate::kernel::{BARRIER_BYTES, LINE_BYTES};
use crate::ops::delta_net::parameters::Work;

pub(super) const CHUNK: usize = 64;
/// The rows of a state that one warpgroup has.
pub(super) const GROUP_ROWS: usize = 64;
const GROUP_THREADS: u32 = 128;
pub(super) const PREPARE_THREADS: u32 = GROUP_THREADS;
/// The most value heads that one block prepares for their key head.
pub(super) const PREPARED_HEADS: usize = 4;
/// More sequences than these are neither sorted by length nor cut.
pub(super) const MOST_SORTED: usize = 1024;
pub(super) const RECORD_STRIDE: usize = 85 * LINE_BYTES as usize;
pub(super) const SEGMENT_BYTES: usize = 32;
/// 64 tokens by 64 columns.
const PANEL_BYTES: u32 = CHUNK as u32 * LINE_BYTES;
/// A chunk's queries and keys, their norms, and two gates for each head.
const PREPARING_BYTES: u32 =
    4 * PANEL_BYTES + ((2 + 2 * PREPARED_HEADS) * CHUNK * size_of::<f32>()) as u32;
/// The warpgroups that prepare on one multiprocessor.
pub(super) const PREPARING_GROUPS: u32 = 4;
/// A record in shared memory: two whole matrices, and its factors.
const STAGED_RECORD_BYTES: u32 = 2 * PANEL_BYTES + 528;
const MOST_STAGES: u32 = 4;

/// What the warpgroups of a block that prepares need together, which also holds two stages.
const OVERLAPPED_BYTES: u32 = PREPARING_GROUPS * PREPARING_BYTES.next_multiple_of(1024);

/// Whether Hopper's own kernels run. They fit unless its shared memory has been limited.
pub(super) fn is_hopper(resources: &Resources) -> bool {
    resources.path == KernelPath::Hopper && resources.shared_bytes >= OVERLAPPED_BYTES
}

/// A state in FP32, and a transition in 16 bits.
pub(super) fn summary_bytes(size: usize) -> usize {
    size * size * 6
}

kernel_struct! {
    pub(crate) struct Chunking {
        records: u64,
        summaries: u64,
        segments: u64,
        total_tokens: u32,
        tasks_per_record: u32,
        /// How far the tasks that prepare at one time reach.
        wave_tokens: u32,
        summary_count: u32,
        segment_count: u32,
        segment_chunks: u32,
        uncut_chunks: u32,
    }
}

kernel_struct! {
    pub(crate) struct Parameters {
        query_map: TensorMap,
        key_map: TensorMap,
        value_map: TensorMap,
        out_map: TensorMap,
        work: Work,
        chunking: Chunking,
    }
}

/// The start of each kernel's source.
fn source(element: DType, size: usize, constants: &Constants<'_>, members: &str) -> Source {
    let common: &Constants<'_> = &[
        ("RECORD_STRIDE", &RECORD_STRIDE),
        ("SEGMENT_BYTES", &SEGMENT_BYTES),
        ("SUMMARY_BYTES", &summary_bytes(size)),
        ("MOST_SORTED", &MOST_SORTED),
        ("PREPARED_HEADS", &PREPARED_HEADS),
        ("PREPARING_BYTES", &PREPARING_BYTES),
    ];
    let constants = [&[("SIZE", &size as _)], constants].concat();
    Source::new().declare::<Parameters>().config("Chunked", &[], common, "").config(
        "Config",
        &[("Element", Some(element))],
        &constants,
        members,
    )
}

/// The kernel of `delta_net/prepare.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PrepareKernel {
    pub element: DType,
    pub size: usize,
    pub is_hopper: bool,
}

impl KernelSpec for PrepareKernel {
    fn shared_bytes(&self) -> u32 {
        PREPARING_BYTES
    }

    fn name(&self) -> String {
        format!("ferrogemm_delta_net_prepare_{}_{}", self.element, self.size)
    }

    fn source(&self) -> String {
        // Older cards round to TF32 by several instructions, which need more registers.
        let blocks_per_sm = PREPARING_GROUPS - u32::from(!self.is_hopper);
        source(self.element, self.size, &[("OVERLAPS", &false)], "")
            .include("delta_net/prepare")
            .finish(&self.name(), PREPARE_THREADS, blocks_per_sm, "prepare<Config>")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pass {
    /// Finds what segments do to any state.
    Summarize,
    /// Finds the results and the last states.
    Finish,
    /// The same for one sequence, while other blocks prepare it. Only Hopper has this.
    Overlap,
}

/// A kernel of `delta_net/scan.cuh`, or that of `delta_net/overlapped.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ScanKernel {
    pub element: DType,
    pub size: usize,
    pub is_hopper: bool,
    pub pass: Pass,
    /// The consumer warpgroups of a block.
    pub groups: usize,
    pub state_vectors: bool,
    pub stages: u32,
}

impl ScanKernel {
    pub fn with_stages_within(self, bytes: u32) -> Self {
        Self { stages: (bytes / self.stage_bytes()).clamp(1, MOST_STAGES), ..self }
    }

    /// With its barriers.
    fn stage_bytes(&self) -> u32 {
        let panels = (2 * self.size / GROUP_ROWS + self.groups) as u32;
        panels * PANEL_BYTES + STAGED_RECORD_BYTES + 2 * BARRIER_BYTES
    }

    pub fn threads(&self) -> u32 {
        GROUP_THREADS
            * if self.pass == Pass::Overlap { PREPARING_GROUPS } else { self.groups as u32 + 1 }
    }

    /// The blocks for one head of one segment.
    pub fn parts(&self) -> usize {
        self.size / (self.groups * GROUP_ROWS) * if self.pass == Pass::Summarize { 2 } else { 1 }
    }

    fn wgmmas(&self) -> String {
        let member = |name, cols: usize, b_is_k_major| {
            let (input, cols) = (self.element, cols as u32);
            Wgmma { input, cols, a_in_registers: true, a_is_k_major: true, b_is_k_major }
                .member_function(name)
        };
        member("mma_k_major", CHUNK, true) + &member("mma_mn_major", self.size, false)
    }
}

impl KernelSpec for ScanKernel {
    fn shared_bytes(&self) -> u32 {
        let least = if self.pass == Pass::Overlap { OVERLAPPED_BYTES } else { 0 };
        least.max(self.stages * self.stage_bytes())
    }

    fn name(&self) -> String {
        let Self { element, size, groups, .. } = self;
        let pass = format!("{:?}", self.pass).to_lowercase();
        let path = if self.is_hopper { 90 } else { 80 };
        format!("ferrogemm_delta_net_{pass}_sm{path}_{element}_{size}x{groups}")
    }

    fn source(&self) -> String {
        let constants: &Constants<'_> = &[
            ("IS_HOPPER", &self.is_hopper),
            ("SUMMARIZES", &(self.pass == Pass::Summarize)),
            ("OVERLAPS", &(self.pass == Pass::Overlap)),
            ("THREADS", &self.threads()),
            ("GROUPS", &self.groups),
            ("PARTS", &self.parts()),
            ("STAGES", &self.stages),
            ("STATE_VECTORS", &self.state_vectors),
            ("SHARED_BYTES", &self.shared_bytes()),
        ];
        let members = if self.is_hopper { self.wgmmas() } else { String::new() };
        let body = if self.pass == Pass::Overlap { "overlapped" } else { "scan" };
        source(self.element, self.size, constants, &members)
            .include(&format!("delta_net/{body}"))
            .finish(&self.name(), self.threads(), 1, &format!("{body}<Config>"))
    }
}
