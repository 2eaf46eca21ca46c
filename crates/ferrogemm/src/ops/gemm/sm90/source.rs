//! Prints a GEMM kernel as a C++ struct with named fields.

use super::kernel::HopperKernel;
use crate::jit::KernelSpec;
use crate::kernel::source::{Constants, Source, member_templates};
use crate::kernel::wgmma::Wgmma;
use crate::ops::gemm::tiled::epilogue::Epilogue;
use crate::ops::gemm::tiled::tiling::Cluster;

impl KernelSpec for HopperKernel {
    fn name(&self) -> String {
        let kind = self.schedule.kind_of_kernel();
        format!("ferrogemm_{kind}_{}_{}_{}", self.input, self.output, self.tiling)
    }

    fn shared_bytes(&self) -> u32 {
        self.total_shared_bytes()
    }

    fn source(&self) -> String {
        let tiling = &self.tiling;
        let (schedule_header, schedule) = self.schedule.header_and_type();
        let (epilogue_header, epilogue) = self.epilogue.header_and_type();
        let sum = if self.is_scaled() { "PromotedSum" } else { "DirectSum" };
        let (consumer_registers, producer_registers) = self.register_split().unwrap_or_default();
        let types = [
            ("Input", Some(self.input)),
            ("Output", Some(self.output)),
            ("Addend", self.addend),
            ("Bias", self.bias),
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
            ("a_scale_span", &self.a_scale_span),
            ("b_scale_span", &self.b_scale_span),
            ("chunk_row_bytes", &self.epilogue.chunk_row_bytes()),
            ("epilogue_bytes_per_warp", &self.epilogue_bytes_per_warp()),
            ("shared_bytes", &self.total_shared_bytes()),
            ("consumer_registers", &consumer_registers),
            ("producer_registers", &producer_registers),
            ("is_swapped", &tiling.is_swapped),
            ("is_gated", &(self.epilogue == Epilogue::Gated)),
            ("is_scaled", &self.is_scaled()),
            ("a_scales_stages", &(self.is_scaled() && !self.a_scales_tile)),
            ("b_scales_stages", &(self.is_scaled() && !self.b_scales_tile)),
            ("a_scales_tile", &self.a_scales_tile),
            ("b_scales_tile", &self.b_scales_tile),
            ("a_is_k_major", &self.a_is_k_major),
            ("b_is_k_major", &self.b_is_k_major),
            ("shares_a", &(tiling.cluster == Cluster::SharedRows)),
            ("shares_b", &(tiling.cluster == Cluster::SharedCols)),
            ("adds_to_output", &self.epilogue.adds_to_output()),
        ];
        let mma = Wgmma {
            input: self.input,
            cols: self.mma_cols(),
            a_in_registers: false,
            a_is_k_major: self.a_is_k_major,
            b_is_k_major: self.b_is_k_major,
        };
        let parts =
            member_templates(&[("Schedule", schedule), ("Sum", sum), ("Epilogue", epilogue)]);
        self.schedule
            .declare_parameters(Source::new())
            .include(&format!("gemm/epilogue/{epilogue_header}"))
            .include(&format!("gemm/schedule/{schedule_header}"))
            .include("gemm/sm90/gemm")
            .config(
                "Config",
                &types,
                constants,
                &format!("{parts}\n{}", mma.member_function("mma")),
            )
            .finish(&self.name(), self.threads(), tiling.blocks_per_sm(), "gemm<Config>")
    }
}
