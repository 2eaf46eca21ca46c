//! Estimates how long a plan takes.

use super::GemmPlan;
use super::kernel::Epilogue;
use super::problem::{LINE_BYTES, Problem, Resources};
use super::tiling::{Cluster, SLAB_ROWS};

const CLOCKS_PER_US: f32 = 1700.0;

pub(super) fn microseconds(problem: &Problem, plan: &GemmPlan, resources: &Resources) -> f32 {
    let (kernel, tiling) = (&plan.kernel, &plan.tiling);
    let (a, b) = problem.sides(tiling.is_swapped);
    let slabs = a.len.min(tiling.rows()).div_ceil(SLAB_ROWS) as f32;
    let cols = tiling.cols as f32;
    let loaded = ((a.len.min(tiling.rows()) + b.len.min(tiling.cols)) * LINE_BYTES) as f32;
    let from_l2 = loaded
        - match tiling.cluster {
            Cluster::SharedRows => (tiling.rows() * LINE_BYTES / 2) as f32,
            Cluster::SharedCols => (tiling.cols * LINE_BYTES / 2) as f32,
            _ => 0.0,
        };
    let a_reads = if kernel.a_in_registers() { 1.0 } else { kernel.col_steps() as f32 };
    let shared = slabs * (64.0 * a_reads + cols) + loaded / 128.0;
    let promotion = if kernel.b_scale_span == 1 { cols } else { cols / 2.0 };
    let chain = match kernel.is_scaled() {
        true => {
            tiling.row_steps as f32 * (2.0 * cols + promotion + 150.0 * kernel.col_steps() as f32)
        }
        false => 100.0,
    };
    let busy = plan.blocks.min(resources.sms) as f32;
    let stage = (2.0 * slabs * cols)
        .max(0.85 * shared)
        .max(chain)
        .max(from_l2 / 50.0)
        .max(from_l2 * busy / 4000.0)
        + 0.1 * shared
        + 0.002 * from_l2;
    let values = slabs * 64.0 * cols;
    let epilogue = match kernel.epilogue {
        Epilogue::Staged { .. } if tiling.stages_whole_output => 300.0 + values / 50.0,
        Epilogue::Staged { .. } => 300.0 + values / 25.0,
        Epilogue::Direct => 300.0 + values / 4.0,
        Epilogue::SplitK => 1200.0 + values / 4.0,
    };
    let stages = problem.k_stages().div_ceil(tiling.cluster.k_splits()) as f32;
    let waves = (plan.cluster_tiles * tiling.cluster.size()).div_ceil(resources.sms) as f32;
    let shallow = if kernel.stages < 4 { 1.03 } else { 1.0 };
    let compute = waves * (stages * stage * shallow + epilogue) / CLOCKS_PER_US;
    let bytes = problem.batch as f32
        * ((a.len as f32 + b.len as f32) * problem.k as f32 * problem.input.size() as f32
            + a.len as f32 * b.len as f32 * problem.output.size() as f32);
    let memory = bytes / (880.0 * resources.memory_gb_per_s as f32);
    (compute.powi(3) + memory.powi(3)).cbrt() + if tiling.is_compact { 1.5 } else { 2.0 }
}
