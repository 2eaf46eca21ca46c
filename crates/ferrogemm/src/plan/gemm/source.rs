//! Prints a GEMM kernel as a C++ struct with named fields.

use super::epilogue::Epilogue;
use super::kernel::GemmKernel;
use super::parameters::Parameters;
use super::problem::Schedule;
use super::tiling::Cluster;
use crate::DType;
use crate::jit::{KernelField, KernelSpec, entry_point};
use crate::plan::k_group_table::KGroup;
use crate::plan::wgmma::Wgmma;

impl KernelSpec for GemmKernel {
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
        let (math_registers, loader_registers) = self.register_split().unwrap_or_default();

        let mut source = String::from("#include \"common/types.cuh\"\n\n");
        Parameters::declare(&mut source);
        if self.schedule == Schedule::KGroups {
            KGroup::declare(&mut source);
        }
        source += &format!("#include \"epilogue/{epilogue_header}.cuh\"\n");
        source += &format!("#include \"schedule/{schedule_header}.cuh\"\n");
        source += "#include \"sm90/gemm.cuh\"\n\nstruct Kernel {\n";
        for (role, part) in [("Schedule", schedule), ("Sum", sum), ("Epilogue", epilogue)] {
            source += &format!("    template <class K> using {role} = {part}<K>;\n");
        }
        let types = [
            ("Input", Some(self.input)),
            ("Output", Some(self.output)),
            ("Addend", self.addend),
            ("Bias", self.bias),
        ];
        for (role, dtype) in types {
            source += &format!("    using {role} = {};\n", dtype.map_or("Absent", DType::name));
        }
        for (name, value) in [
            ("warpgroups", tiling.warpgroups),
            ("tile_rows", tiling.rows()),
            ("tile_cols", tiling.cols),
            ("row_steps", tiling.row_steps),
            ("col_steps", self.col_steps()),
            ("cluster_size", tiling.cluster.size()),
            ("k_splits", tiling.cluster.k_splits()),
            ("stages", self.stages),
            ("a_scale_span", self.a_scale_span),
            ("b_scale_span", self.b_scale_span),
            ("chunk_row_bytes", self.epilogue.chunk_row_bytes()),
            ("epilogue_bytes_per_warp", self.epilogue_bytes_per_warp()),
            ("shared_bytes", self.total_shared_bytes()),
            ("math_registers", math_registers),
            ("loader_registers", loader_registers),
        ] {
            source += &format!("    static constexpr u32 {name} = {value};\n");
        }
        for (name, value) in [
            ("is_swapped", tiling.is_swapped),
            ("is_gated", self.epilogue == Epilogue::Gated),
            ("is_scaled", self.is_scaled()),
            ("a_is_k_major", self.a_is_k_major),
            ("b_is_k_major", self.b_is_k_major),
            ("shares_a", tiling.cluster == Cluster::SharedRows),
            ("shares_b", tiling.cluster == Cluster::SharedCols),
            ("adds_to_output", self.epilogue.adds_to_output()),
        ] {
            source += &format!("    static constexpr bool {name} = {value};\n");
        }
        let mma = Wgmma {
            input: self.input,
            cols: self.mma_cols(),
            a_in_registers: false,
            a_is_k_major: self.a_is_k_major,
            b_is_k_major: self.b_is_k_major,
        };
        source += &format!("\n{}}};\n\n", mma.member_function("mma"));
        source + &entry_point(&self.name(), self.threads(), tiling.blocks_per_sm(), "gemm<Kernel>")
    }
}
