//! An estimate from a B200's nominal rates. It ranks tilings, and is fitted to no measurement.

use super::kernel::{BlackwellKernel, Scaling};
use crate::device::Resources;
use crate::kernel::LINE_BYTES;
use crate::ops::gemm::tiled::epilogue::Epilogue;
use crate::ops::gemm::tiled::problem::Problem;
use crate::ops::gemm::tiled::tiling::Cluster;
use crate::ops::gemm::tiled::tiling::usable_sms;

const CLOCKS_PER_MICROSECOND: f32 = 1800.0;
const LAUNCH: f32 = 2500.0;
const CLUSTER_LAUNCH: f32 = 400.0;
/// From freeing a stage to finding it filled.
const REFILL: f32 = 1500.0;
/// For each column of a stage, whatever the type: the narrower it is, the more K a stage holds.
const TENSOR_COLUMN: f32 = 2.0;
/// For each line that a multiprocessor fetches from L2.
const FETCHED_LINE: f32 = 2.0;
/// The part of the lesser limits that does not hide behind the greatest.
const EXPOSED: f32 = 0.1;

fn overlapped<const N: usize>(limits: [f32; N]) -> f32 {
    let greatest = limits.into_iter().fold(0.0, f32::max);
    greatest + EXPOSED * (limits.iter().sum::<f32>() - greatest)
}

pub(super) fn microseconds(
    problem: &Problem,
    kernel: &BlackwellKernel,
    resources: &Resources,
) -> f32 {
    let tiling = &kernel.tiling;
    let (a, b) = problem.with_longest_group().sides(tiling.is_swapped);
    let (cluster_rows, cluster_cols) = tiling.cluster_extent();
    let (down, across) = (a.len.div_ceil(cluster_rows), b.len.div_ceil(cluster_cols));
    let clusters =
        (usable_sms(resources.sms, tiling.cluster.size()) / tiling.cluster.size()) as f32;
    let turns = (problem.batch as f32 * down as f32 * across as f32 / clusters).ceil();

    let cols = tiling.cols as f32;
    let scaling = match kernel.scaling {
        Scaling::None => 0.0,
        Scaling::Promoted if kernel.b.scale_span == 1 => 100.0 + 2.25 * cols,
        Scaling::Promoted => 100.0 + 1.25 * cols,
        Scaling::Micro => 128.0 * kernel.scale_squares() as f32,
    };
    let lines = a.len.min(tiling.rows()) + b.len.min(kernel.own_cols());
    let stage = overlapped([
        TENSOR_COLUMN * cols,
        FETCHED_LINE * lines as f32,
        scaling,
        REFILL / (kernel.stages - 1) as f32,
    ]);
    let products = problem.k_slices().div_ceil(tiling.cluster.k_splits()) as f32 * stage;

    let epilogue = 300.0
        + cols
            * match kernel.epilogue {
                Epilogue::Staged { .. } => 3.0 * problem.output.size() as f32,
                Epilogue::Gated => 8.0,
                Epilogue::Direct | Epilogue::Transposed => {
                    16.0 * a.len.min(tiling.rows()) as f32 / tiling.rows() as f32
                }
                Epilogue::SplitK => 24.0,
            };
    // While results are stored, the tensor cores run on until they are out of accumulators.
    let tile = match (kernel.scaling, kernel.accumulators) {
        (Scaling::Promoted, slots) => products + (epilogue - slots as f32 * stage).max(0.0),
        (_, 1) => overlapped([products, epilogue]) + 200.0 + cols,
        _ => overlapped([products, epilogue]),
    };

    let operand_lines = (a.len as f32 + b.len as f32) * problem.k_slices() as f32;
    let output_bytes = a.len as f32 * b.len as f32 * problem.output.size() as f32;
    let bytes = problem.batch as f32 * (operand_lines * LINE_BYTES as f32 + output_bytes);
    let memory = CLOCKS_PER_MICROSECOND * bytes / (1e3 * resources.memory_gb_per_s as f32);
    let start = LAUNCH + if tiling.cluster == Cluster::Single { 0.0 } else { CLUSTER_LAUNCH };
    (start + overlapped([turns * tile, memory]) + epilogue) / CLOCKS_PER_MICROSECOND
}
