//! The source of the attention kernels.

use super::job::CacheFormat;
use super::parameters::{Parameters, Split};
use super::tiling::AttentionTiling;
use crate::cuda::driver::Launch;
use crate::jit::KernelSpec;
use crate::kernel::source::{Constants, Source, member_templates};
use crate::kernel::strided::Strided;
use crate::kernel::wgmma::Wgmma;
use crate::{DType, Settings};

/// A kernel of `attention/`. Lengths, strides, heads, masks and page tables are run-time values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionKernel {
    /// How it divides its work.
    pub tiling: AttentionTiling,
    /// FP16 or BF16.
    pub element: DType,
    /// What the tensor cores take, which may be FP16 where the queries are BF16.
    pub multiplicand: DType,
    /// Of the keys and values.
    pub format: CacheFormat,
    /// Whether indices choose the keys.
    pub is_sparse: bool,
    /// Whether there is a sliding window.
    pub has_window: bool,
    /// Whether there is a soft cap.
    pub has_cap: bool,
    /// Whether the scale is negative.
    pub negates: bool,
}

impl AttentionKernel {
    /// With keys of the queries' type, and no option.
    pub fn plain(tiling: AttentionTiling, element: DType) -> Self {
        let [is_sparse, has_window, has_cap, negates] = [false; 4];
        let format = CacheFormat::Plain;
        Self {
            tiling,
            element,
            multiplicand: element,
            format,
            is_sparse,
            has_window,
            has_cap,
            negates,
        }
    }

    /// The wgmmas, as members of the configuration.
    fn products(&self) -> String {
        let is_latent = self.tiling.is_latent();
        let score = Wgmma {
            input: self.multiplicand,
            cols: self.tiling.keys,
            a_in_registers: is_latent,
            a_is_k_major: true,
            b_is_k_major: true,
        };
        let add_values = Wgmma {
            input: self.multiplicand,
            cols: self.tiling.value_size() / if is_latent { 2 } else { 1 },
            a_in_registers: !is_latent,
            a_is_k_major: !is_latent,
            b_is_k_major: false,
        };
        let start_scores = Wgmma { a_in_registers: false, a_is_k_major: false, ..score };
        let all = [("score", score), ("add_values", add_values), ("start_scores", start_scores)];
        let taken = all.iter().take(if is_latent { 3 } else { 2 });
        taken.map(|(name, wgmma)| format!("\n{}", wgmma.member_function(name))).collect()
    }
}

impl KernelSpec for AttentionKernel {
    fn name(&self) -> String {
        let AttentionTiling { head_size, rows, keys, is_portable, gathers, .. } = self.tiling;
        let path = if is_portable { "portable_" } else { "" };
        let kind = match (self.is_sparse, gathers) {
            (true, _) => "sparse_",
            _ if self.tiling.is_clustered() => "clustered_",
            (false, true) => "gathering_",
            (false, false) => "",
        };
        let cache = if self.format == CacheFormat::Plain { "" } else { "_e4m3" };
        format!(
            "ferrogemm_{path}{kind}attention_{}{cache}_d{head_size}_{rows}x{keys}",
            self.element
        )
    }

    fn shared_bytes(&self) -> u32 {
        self.tiling.shared_bytes(self.format)
    }

    fn source(&self) -> String {
        let tiling = &self.tiling;
        let [most_registers, fewest_registers] = tiling.registers(self.format).unwrap_or_default();
        let names = match tiling.is_latent() {
            true => ["scorer_registers", "adder_registers"],
            false => ["consumer_registers", "producer_registers"],
        };
        let stages_results = !tiling.gathers && [64, 128].contains(&tiling.head_size);
        let constants: &Constants<'_> = &[
            ("is_portable", &tiling.is_portable),
            ("gathers", &tiling.gathers),
            ("is_latent", &tiling.is_latent()),
            ("is_sparse", &self.is_sparse),
            ("format", &(self.format as u32)),
            ("head_size", &tiling.head_size),
            ("value_size", &tiling.value_size()),
            ("tile_rows", &tiling.rows),
            ("tile_keys", &tiling.keys),
            ("stages", &tiling.stages),
            ("queries_in_registers", &tiling.queries_in_registers),
            ("stages_results", &stages_results),
            ("has_window", &self.has_window),
            ("has_cap", &self.has_cap),
            ("negates", &self.negates),
            ("threads", &tiling.threads(self.format)),
            ("shared_bytes", &self.shared_bytes()),
            (names[0], &most_registers),
            (names[1], &fewest_registers),
        ];
        let source = Source::new().declare::<Strided>().declare::<Parameters>();
        let with_producer = |source: Source, header: &str, producer: &str| {
            let members = member_templates(&[("Producer", producer)]) + &self.products();
            (source.include(header).include("attention/sm90"), members, "hopper_attention")
        };
        let (source, members, body) = match (tiling.is_portable, tiling.gathers) {
            (true, false) => {
                (source.include("attention/sm80"), String::new(), "portable_attention")
            }
            (true, true) => (
                source.include("attention/sm80_gather"),
                String::new(),
                "portable_gathering_attention",
            ),
            (false, _) if tiling.is_clustered() => {
                (source.include("attention/clustered"), String::new(), "clustered_attention")
            }
            (false, _) if tiling.has_few_rows() && tiling.is_latent() => (
                source.include("attention/few_rows_latent"),
                String::new(),
                "few_latent_rows_attention",
            ),
            (false, _) if tiling.has_few_rows() => {
                (source.include("attention/few_rows"), String::new(), "few_rows_attention")
            }
            (false, _) if tiling.is_latent() => (
                source.include("attention/latent_sm90"),
                self.products(),
                "hopper_latent_attention",
            ),
            (false, false) => with_producer(source, "attention/sm90_tma", "TmaProducer"),
            (false, true) => with_producer(source, "attention/sm90_gather", "GatheringProducer"),
        };
        let types = [("Element", Some(self.element)), ("Multiplicand", Some(self.multiplicand))];
        let source = source.config("Config", &types, constants, &members);
        let body = format!("{body}<Config>");
        source.finish(&self.name(), tiling.threads(self.format), tiling.blocks_per_sm, &body)
    }
}

/// The kernel of `attention/merge.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct MergeKernel {
    pub element: DType,
    pub value_size: u32,
}

impl MergeKernel {
    const THREADS: u32 = 128;
    /// The values that a block reads, until there are so many blocks for each slot.
    const MOST_SHARES: u32 = 6;
    const SHARE: u32 = 2048;

    pub fn launch(&self, split: &Split, settings: Settings) -> Launch {
        let blocks = split.teams.value * split.team.value;
        let grid = [
            blocks,
            (split.part_rows * self.value_size).div_ceil(Self::SHARE).min(Self::MOST_SHARES),
            1,
        ];
        Launch { grid, ..Launch::new(blocks, Self::THREADS, settings) }
    }
}

impl KernelSpec for MergeKernel {
    fn name(&self) -> String {
        format!("ferrogemm_merge_attention_{}_d{}", self.element, self.value_size)
    }

    fn source(&self) -> String {
        let constants: &Constants<'_> =
            &[("gathers", &true), ("value_size", &self.value_size), ("threads", &Self::THREADS)];
        Source::new()
            .declare::<Strided>()
            .declare::<Parameters>()
            .include("attention/merge")
            .config("Config", &[("Element", Some(self.element))], constants, "")
            .finish(&self.name(), Self::THREADS, 6, "merge_attention<Config>")
    }
}
