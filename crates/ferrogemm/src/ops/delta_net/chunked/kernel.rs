//! The two chunked kernels, and the sizes of what they pass through scratch memory.

use crate::DType;
use crate::cuda::tensor_map::TensorMap;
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
const MOST_STAGES: u32 = 4;

/// A state in FP32, and a transition in 16 bits.
pub(super) fn summary_bytes(size: usize) -> usize {
    size * size * 6
}

kernel_struct! {
    pub(crate) struct Chunking {
        records: u64,
        summaries: u64,
        segments: u64,
        record_count: u32,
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

/// The start of either kernel's source.
fn source(element: DType, size: usize, constants: &Constants<'_>, members: &str) -> Source {
    let scratch: &Constants<'_> = &[
        ("RECORD_STRIDE", &RECORD_STRIDE),
        ("SEGMENT_BYTES", &SEGMENT_BYTES),
        ("SUMMARY_BYTES", &summary_bytes(size)),
        ("MOST_SORTED", &MOST_SORTED),
    ];
    let constants = [&[("SIZE", &size as _)], constants].concat();
    Source::new().declare::<Parameters>().config("Scratch", &[], scratch, "").config(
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
}

impl KernelSpec for PrepareKernel {
    fn shared_bytes(&self) -> u32 {
        let vectors = (2 + 2 * PREPARED_HEADS) * CHUNK * size_of::<f32>();
        4 * PANEL_BYTES + vectors as u32
    }

    fn name(&self) -> String {
        format!("ferrogemm_delta_net_prepare_{}_{}", self.element, self.size)
    }

    fn source(&self) -> String {
        let constants: &Constants<'_> = &[
            ("THREADS", &PREPARE_THREADS),
            ("HEADS", &PREPARED_HEADS),
            ("SHARED_BYTES", &self.shared_bytes()),
        ];
        source(self.element, self.size, constants, "").include("delta_net/prepare").finish(
            &self.name(),
            PREPARE_THREADS,
            4,
            "prepare<Config>",
        )
    }
}

/// A kernel of `delta_net/scan.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ScanKernel {
    pub element: DType,
    pub size: usize,
    pub is_hopper: bool,
    /// Whether it finds what segments do to any state, in place of results.
    pub summarizes: bool,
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
        panels * PANEL_BYTES + RECORD_STRIDE.next_multiple_of(1024) as u32 + 2 * BARRIER_BYTES
    }

    pub fn threads(&self) -> u32 {
        (self.groups as u32 + 1) * GROUP_THREADS
    }

    /// The blocks for one head of one segment.
    pub fn parts(&self) -> usize {
        self.size / (self.groups * GROUP_ROWS) * if self.summarizes { 2 } else { 1 }
    }

    fn wgmmas(&self) -> String {
        let member = |name, cols, b_is_k_major| {
            let input = self.element;
            Wgmma { input, cols, a_in_registers: true, a_is_k_major: true, b_is_k_major }
                .member_function(name)
        };
        let by_rows = [16, 64].map(|cols| member("mma_k_major", cols, true));
        by_rows.concat() + &member("mma_mn_major", self.size as u32, false)
    }
}

impl KernelSpec for ScanKernel {
    fn shared_bytes(&self) -> u32 {
        self.stages * self.stage_bytes()
    }

    fn name(&self) -> String {
        let pass = if self.summarizes { "summarize" } else { "scan" };
        let path = if self.is_hopper { 90 } else { 80 };
        format!(
            "ferrogemm_delta_net_{pass}_sm{path}_{}_{}x{}",
            self.element, self.size, self.groups
        )
    }

    fn source(&self) -> String {
        let constants: &Constants<'_> = &[
            ("IS_HOPPER", &self.is_hopper),
            ("SUMMARIZES", &self.summarizes),
            ("GROUPS", &self.groups),
            ("PARTS", &self.parts()),
            ("STAGES", &self.stages),
            ("STATE_VECTORS", &self.state_vectors),
            ("SHARED_BYTES", &self.shared_bytes()),
        ];
        let members = if self.is_hopper { self.wgmmas() } else { String::new() };
        source(self.element, self.size, constants, &members).include("delta_net/scan").finish(
            &self.name(),
            self.threads(),
            1,
            "scan<Config>",
        )
    }
}
