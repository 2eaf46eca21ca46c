//! Prints a GEMM kernel as a C++ struct with named fields.

use super::kernel::HopperKernel;
use crate::jit::KernelSpec;
use crate::kernel::source::{Constants, Source, member_templates};
use crate::kernel::wgmma::Wgmma;
use crate::ops::gemm::feed::Feed;
use crate::ops::gemm::tiled::epilogue::Epilogue;
use crate::ops::gemm::tiled::problem::WeightConversion;
use crate::ops::gemm::tiled::tiling::Cluster;
use crate::{DType, Format};

impl KernelSpec for HopperKernel {
    fn name(&self) -> String {
        let kind = self.schedule.kind_of_kernel();
        let labels =
            self.label.map(|_| if self.window_rows.is_some() { "windows" } else { "labels" });
        let traits =
            [labels, self.draws_tickets.then_some("tickets"), self.feed.map(Feed::in_words)];
        let weights = self.four_bit_weights.map_or(String::new(), |format| format!("_{format}"));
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
        let (sum_header, sum) = match (self.conversion, self.is_promoted) {
            (Some(WeightConversion::W4a16), _) => ("w4a16_mainloop", "W4a16Sum"),
            (Some(WeightConversion::W4a8), _) => ("w4a8_mainloop", "W4a8Sum"),
            (_, true) => ("mainloop", "PromotedSum"),
            (_, false) => ("mainloop", "DirectSum"),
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
            ("b_line_bytes", &self.line_bytes(true)),
            ("b_lines", &self.lines(true)),
            ("slices", &tiling.slices()),
            ("width_step", &self.width_step()),
            ("scale_word_bytes", &self.scale_word_bytes()),
            ("has_4_bit_rows", &self.has_four_bit_rows()),
            ("restating_warps", &self.restating_warps()),
            ("note_bytes", &self.note_bytes()),
            ("loads_scales", &(self.is_scaled() || self.four_bit_weights.is_some())),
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
            (
                "a_scales_stages",
                &(self.is_scaled() && !self.a_scales_tile && !self.has_four_bit_rows()),
            ),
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
                a_in_registers: self.has_four_bit_rows(),
                a_is_k_major: self.a_is_k_major,
                b_is_k_major: self.b_is_k_major,
            };
            mma.member_function("mma")
        };
        let mmas: String = (1..=self.mma_cols() / self.width_step()).map(mma).collect();
        let parts =
            member_templates(&[("Schedule", schedule), ("Sum", sum), ("Epilogue", epilogue)]);
        let weights = self.four_bit_weights;
        self.schedule
            .declare_parameters(Source::new())
            .config(
                "FourBitWeights",
                &[
                    ("Values", weights.map(Format::element)),
                    ("Scale", weights.map(Format::scale)),
                    (
                        "ZeroPoint",
                        weights.filter(|format| format.has_zero_points()).map(|_| DType::U8),
                    ),
                ],
                &[
                    ("rows", &self.operand(!tiling.is_swapped).0),
                    ("k_per_scale", &weights.map_or(0, |format| format.block()[1])),
                ],
                "",
            )
            .include(&format!("gemm/epilogue/{epilogue_header}"))
            .include(&format!("gemm/schedule/{schedule_header}"))
            .include(&format!("gemm/sm90/{sum_header}"))
            .include("gemm/sm90/gemm")
            .config(
                "Config",
                &types,
                constants,
                &format!("    using Weights = FourBitWeights;\n{parts}\n{mmas}"),
            )
            .finish(&self.name(), self.threads(), tiling.blocks_per_sm(), "gemm<Config>")
    }
}
