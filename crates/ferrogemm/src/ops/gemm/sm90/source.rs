//! Prints a GEMM kernel as a C++ struct with named fields.

use super::kernel::HopperKernel;
use crate::jit::KernelSpec;
use crate::kernel::source::{Constants, Source, member_templates};
use crate::kernel::wgmma::Wgmma;
use crate::ops::gemm::feed::Feed;
use crate::ops::gemm::tiled::epilogue::Epilogue;
use crate::ops::gemm::tiled::tiling::Cluster;

impl KernelSpec for HopperKernel {
    fn name(&self) -> String {
        let kind = self.schedule.kind_of_kernel();
        let labels =
            self.label.map(|_| if self.window_rows.is_some() { "windows" } else { "labels" });
        let traits =
            [labels, self.draws_tickets.then_some("tickets"), self.feed.map(Feed::in_words)];
        let weights = if self.has_fp4_rows { "_mxfp4" } else { "" };
        let name =
            format!("ferrogemm_{kind}_{}{weights}_{}_{}", self.input, self.output, self.tiling);
        traits.into_iter().flatten().fold(name, |name, word| format!("{name}_{word}"))
    }

    fn shared_bytes(&self) -> u32 {
        self.total_shared_bytes()
    }

    fn source(&self) -> String {
        let tiling = &self.tiling;
        let (schedule_header, schedule) = match self.window_rows {
            Some(_) => ("label_windows", "LabelWindowSchedule"),
            None => self.schedule.header_and_type(),
        };
        let (epilogue_header, epilogue) = self.epilogue.header_and_type();
        let (sum_header, sum) = match (self.has_fp4_rows, self.is_promoted) {
            (true, _) => ("fp4_mainloop", "Fp4Sum"),
            (false, true) => ("mainloop", "PromotedSum"),
            (false, false) => ("mainloop", "DirectSum"),
        };
        let (consumer_registers, producer_registers) = self.register_split().unwrap_or_default();
        let types = [
            ("Input", Some(self.input)),
            ("Output", Some(self.output)),
            ("Addend", self.addend),
            ("Bias", self.bias),
            ("Label", self.label),
            ("Token", self.feed.and_then(Feed::token_type)),
        ];
        let constants: &Constants<'_> = &[
            ("warpgroups", &tiling.warpgroups),
            ("tile_rows", &tiling.rows()),
            ("tile_cols", &tiling.cols),
            ("row_steps", &tiling.row_steps),
            ("col_steps", &self.col_steps()),
            ("cluster_size", &tiling.cluster.size()),
            ("k_splits", &tiling.cluster.k_splits()),
            ("stages", &self.stages),
            ("a_line_bytes", &self.line_bytes(false)),
            ("width_step", &self.width_step()),
            ("scale_word_bytes", &self.scale_word_bytes()),
            ("has_fp4_rows", &self.has_fp4_rows),
            ("a_scale_span", &self.a_scale_span),
            ("b_scale_span", &self.b_scale_span),
            ("chunk_row_bytes", &self.epilogue.chunk_row_bytes()),
            ("epilogue_bytes_per_warp", &self.epilogue_bytes_per_warp()),
            ("shared_bytes", &self.total_shared_bytes()),
            ("consumer_registers", &consumer_registers),
            ("producer_registers", &producer_registers),
            ("is_compact", &tiling.is_compact),
            ("is_swapped", &tiling.is_swapped),
            ("is_gated", &(self.epilogue == Epilogue::Gated)),
            ("is_scaled", &self.is_scaled()),
            ("a_scales_stages", &(self.is_scaled() && !self.a_scales_tile && !self.has_fp4_rows)),
            ("b_scales_stages", &(self.is_scaled() && !self.b_scales_tile)),
            ("a_scales_tile", &self.a_scales_tile),
            ("b_scales_tile", &self.b_scales_tile),
            ("a_is_k_major", &self.a_is_k_major),
            ("b_is_k_major", &self.b_is_k_major),
            ("shares_a", &(tiling.cluster == Cluster::SharedRows)),
            ("shares_b", &(tiling.cluster == Cluster::SharedCols)),
            ("balances_groups", &true),
            ("piece_lines", &self.piece_lines()),
            ("splits_tail", &tiling.splits_tail),
            ("draws_tickets", &self.draws_tickets),
            ("window_rows", &self.window_rows.unwrap_or(0)),
            ("prefetches_output", &self.epilogue.adds_to_output()),
            ("feeds_tokens", &self.feed.is_some()),
            ("gathers_tokens", &(self.feed == Some(Feed::Gather))),
            ("activates_tokens", &(self.feed == Some(Feed::Activate))),
            ("quantizer_warps", &self.quantizer_warps()),
            ("adds_to_output", &self.epilogue.adds_to_output()),
        ];
        let mma = |steps: u32| {
            let mma = Wgmma {
                input: self.input,
                cols: steps * self.width_step(),
                a_in_registers: self.has_fp4_rows,
                a_is_k_major: self.a_is_k_major,
                b_is_k_major: self.b_is_k_major,
            };
            mma.member_function("mma")
        };
        let mmas: String = (1..=self.mma_cols() / self.width_step()).map(mma).collect();
        let parts =
            member_templates(&[("Schedule", schedule), ("Sum", sum), ("Epilogue", epilogue)]);
        self.schedule
            .declare_parameters(Source::new())
            .include(&format!("gemm/epilogue/{epilogue_header}"))
            .include(&format!("gemm/schedule/{schedule_header}"))
            .include(&format!("gemm/sm90/{sum_header}"))
            .include("gemm/sm90/gemm")
            .config("Config", &types, constants, &format!("{parts}\n{mmas}"))
            .finish(&self.name(), self.threads(), tiling.blocks_per_sm(), "gemm<Config>")
    }
}
