//! Prices a workload. Several limits bound a kernel, and the tightest one sets its time.

use super::skew::Exposure;
use super::workload::Workload;
use crate::ops::gemm::fitted::{CLOCKS_PER_MICROSECOND, cost_model, soft_max};
use crate::ops::gemm::tiled::epilogue::Epilogue;
use crate::ops::gemm::tiled::problem::WeightConversion::{Restated, W4a8, W4a16};
use crate::ops::gemm::tiled::tiling::{Cluster, Tiling};

cost_model! { CostModel {
    /// From one kernel's end to the next one's first product.
    launch: 1190.0,
    /// Extra for a block that cannot start up beside its predecessor.
    exclusive_launch: 987.0,
    /// What a compact block pays in its place when it must first wait for its groups.
    grouped_launch: 2980.0,
    cluster_launch: 129.0,
    /// Extra for each block of a cluster.
    cluster_block: 59.8,
    /// For each of a pair's stages, which both blocks must free.
    pair_refill: 137.0,
    /// For each stage, in a pair that shares its rows and in one that shares its columns.
    shared_rows_stage: 23.2,
    shared_cols_stage: 12.6,
    /// Extra for the first of those in a dense product, if the rows are the smaller operand and L2 has them anyway.
    shared_warm_rows_stage: 5.0,
    /// The first, where a stage is freed while the next is multiplied.
    unpromoted_shared_rows_stage: 8.0,
    /// For each 128 bytes that pass through shared memory.
    shared_line: 0.759,
    /// For each 128 bytes that one multiprocessor fetches.
    fetched_line: 0.856,
    /// Extra for those of the larger operand, which come from memory.
    cold_line: 2.01,
    /// For each 128 bytes that L2 delivers to any multiprocessor.
    l2_line: 0.00296,
    /// From freeing a stage to finding it filled.
    refill: 1990.0,
    /// From a warpgroup's last product to its next, besides the promotion.
    scaled_step: 101.0,
    unscaled_step: 165.0,
    /// For each value that a thread promotes, with block scales and with one scale per column.
    promotion: 0.623,
    column_promotion: 3.43,
    /// The latter, where the products of the scales are formed while the tensor cores work.
    prepared_promotion: 3.17,
    /// With FP4 weights: the instructions of one slab's stage, and those for each of its columns.
    fp4_slab: 255.0,
    fp4_column: 1.68,
    /// A warpgroup's time from one such stage to the next, and that for each column.
    fp4_step: 298.0,
    fp4_step_column: 2.52,
    /// The same four under 16-bit tokens.
    fp4_16_slab: 268.0,
    fp4_16_column: 2.41,
    fp4_16_step: 735.0,
    fp4_16_step_column: 1.06,
    /// A factor on the power that those products draw.
    fp4_16_energy: 0.695,
    /// For restating a stage in shared memory: what it adds to the products' time, and the least it takes.
    fp4_restated_extra: 410.0,
    fp4_restated_stage: 688.0,
    /// Extra for reads of FP4, whose lines are half as long and whose scales are gathered.
    fp4_reads: 0.0206,
    /// More in groups, for each 128 further rows of weights that a multiprocessor reads at once. Their
    /// half lines then wait longer in L2.
    fp4_open_rows: 0.0136,
    /// Factors for four-bit weights: two shallow blocks of one warpgroup on a multiprocessor, and in groups, a
    /// pair that shares many tokens and a last wave that may be cut.
    fp4_thin_blocks: 1.08,
    fp4_grouped_pair: 0.943,
    fp4_grouped_tail: 0.995,
    /// Factors on W4A8's and W4A16's conversion in deep stages, and what their whole lines cost to read.
    fp4_deep: 0.904,
    fp4_16_deep: 0.933,
    fp4_deep_reads: 0.0105,
    /// For transposing and storing 16 columns of a slab.
    fp4_store: 121.0,
    /// Between one tile's products and the next's.
    tile_change: 500.0,
    /// For each of a warp's boxes, when it has staging for all of them and when it has not.
    staged_box: 104.0,
    recycled_box: 130.0,
    /// Extra for the latter while writes alone would keep memory busy.
    backed_up_box: 28.3,
    /// For each byte of a staged row, for each slab.
    staged_byte: 1.098,
    /// Extra for each of those that is added to the output.
    added_byte: 4.01,
    direct_store: 26.2,
    /// For activating and quantizing one slab.
    gated_slab: 1140.0,
    /// For the exchange of partial sums, and for each column of each slab in it.
    exchange: 13.1,
    exchanged_column: 9.77,
    /// For a last wave that is cut along K, for each further part, and for each column of each slab in it.
    tail_start: 1050.0,
    tail_part: 537.0,
    tail_column: 14.8,
    /// The share of an epilogue during which the tensor cores idle.
    exposed_epilogue: 1.025,
    /// Memory time relative to the peak rate.
    read_slowdown: 1.027,
    write_slowdown: 1.098,
    /// Extra for reads: when multiprocessors have uneven shares, when clusters crowd some of them,
    /// and when several blocks read the same weights.
    uneven_reads: 0.0926,
    crowded_reads: 0.0614,
    repeated_reads: 0.163,
    /// Extra for dense reads by swapped tiles, and by blocks that leave no room for the next kernel's.
    swapped_reads: 0.0283,
    exclusive_reads: 0.00631,
    /// Extra for uneven shares in groups, whose shares are only a guess.
    uneven_grouped_reads: 0.261,
    /// Extra for dense reads with room for only one stage, and less for each further one.
    shallow_reads: 0.423,
    /// The share of L2's time by which it delays memory, in dense products and in groups.
    l2_delay: 0.0274,
    grouped_l2_delay: 0.455,
    /// Time that a pair loses in groups, relative to two single blocks.
    grouped_pair: 0.012,
    /// Time lost to each kind of [`Exposure`].
    split_groups: 0.0801,
    uneven_pairs: 0.0127,
    swapped_groups: 0.225,
    narrow_groups: 0.00743,
    overrated_groups: 0.03,
    /// The share of a group's dead slabs that take time all the same.
    short_tiles: 0.872,
    /// Factors for tall tiles of each kind, and for widths that end inside a line of the output.
    three_promoting_warpgroups: 0.99,
    three_warpgroups: 1.013,
    two_promoted_slabs: 0.952,
    two_slabs: 1.047,
    odd_width: 1.002,
    odd_promoted_width: 1.02,
    /// A factor for giving up stages to stage a whole tile of results.
    whole_staging: 1.006,
    /// For a warp to quantize one stage: its loads and the rest, and each token.
    quantized_stage: 754.0,
    quantized_token: 57.4,
    /// Under full load the power limit lowers the clock, so all activity costs some time.
    tensor_energy: 0.715,
    unscaled_tensor_energy: 0.127,
    shared_energy: 0.0501,
    l2_energy: 2.54,
    memory_energy: 0.0082,
    /// How little the looser limits matter, within a stage and within a launch.
    stage_sharpness: 5.38,
    launch_sharpness: 4.79,
}}

impl CostModel {
    /// The estimated time of one call among back-to-back ones.
    pub fn microseconds(&self, work: &Workload) -> f32 {
        let spread = if work.is_guess { self.short_tiles } else { 1.0 };
        let critical_slabs = work.mean_slabs + spread * (work.critical_slabs - work.mean_slabs);
        let work = &Workload { critical_slabs, ..*work };
        let tiling = &work.kernel.tiling;
        let epilogue = self.epilogue(work);
        let busiest_sm = work.turns
            * (work.stages_per_tile * self.stage(work)
                + self.exposed_epilogue * epilogue
                + self.tile_change)
            + self.tail(work);

        let stages = work.tiles * work.stages_per_tile;
        let l2 = stages * work.fetched_bytes / 128.0 * self.l2_line;
        let l2_delay = if work.is_guess { self.grouped_l2_delay } else { self.l2_delay };
        let memory = self.memory(work) + l2_delay * l2;
        let tensor_energy = match work.kernel.is_promoted {
            true => self.tensor_energy,
            false if work.kernel.has_four_bit_rows() => self.fp4_16_energy * self.tensor_energy,
            false => self.unscaled_tensor_energy,
        };
        let stage_energy = tensor_energy * tensor_clocks(work, work.mean_slabs)
            + self.shared_energy * shared_lines(work, work.mean_slabs);
        let power =
            stages * stage_energy / work.sms + self.l2_energy * l2 + self.memory_energy * memory;

        let start = self.launch
            + match tiling.is_compact && work.tiles <= work.sms {
                true if work.is_guess => self.grouped_launch,
                true => 0.0,
                false => self.exclusive_launch,
            }
            + if tiling.cluster == Cluster::Single {
                0.0
            } else {
                self.cluster_launch + self.cluster_block * tiling.cluster.size() as f32
            };
        let work_time = soft_max([busiest_sm, l2, memory, power], self.launch_sharpness)
            * self.skew(work.exposure)
            * self.shape(work)
            * self.four_bit_shape(work);
        (start + work_time + epilogue) / CLOCKS_PER_MICROSECOND
    }

    fn tail(&self, work: &Workload) -> f32 {
        let columns = work.critical_slabs * work.kernel.tiling.cols as f32;
        let of_parts = (work.tail_parts - 1.0) * (self.tail_part + self.tail_column * columns);
        if work.kernel.tiling.splits_tail { self.tail_start + of_parts } else { 0.0 }
    }

    /// What the counts miss about each kind of mainloop.
    fn shape(&self, Workload { kernel, .. }: &Workload) -> f32 {
        let Tiling { warpgroups, row_steps, cols, .. } = kernel.tiling;
        let of_rows = match (warpgroups, row_steps, kernel.is_promoted) {
            (3, _, true) => self.three_promoting_warpgroups,
            (3, _, false) => self.three_warpgroups,
            (_, 2, true) => self.two_promoted_slabs,
            (_, 2, false) => self.two_slabs,
            _ => 1.0,
        };
        let of_cols = match (cols > 64 && !cols.is_multiple_of(64), kernel.is_promoted) {
            (true, true) => self.odd_promoted_width,
            (true, false) => self.odd_width,
            (false, _) => 1.0,
        };
        of_rows * of_cols * if kernel.tiling.stages_whole_output { self.whole_staging } else { 1.0 }
    }

    fn four_bit_shape(&self, work: &Workload) -> f32 {
        let tiling = &work.kernel.tiling;
        let are_thin_blocks = tiling.warpgroups == 1 && work.tiles_per_sm > work.turns;
        let is_grouped_pair = work.is_guess && tiling.cluster.shares_an_operand();
        let factors = [
            (are_thin_blocks && !tiling.is_deep, self.fp4_thin_blocks),
            (is_grouped_pair && work.cols >= 128.0, self.fp4_grouped_pair),
            (work.is_guess && tiling.splits_tail, self.fp4_grouped_tail),
        ];
        let has_four_bits = work.kernel.four_bit_weights.is_some();
        factors
            .iter()
            .filter(|(applies, _)| *applies && has_four_bits)
            .map(|(_, factor)| factor)
            .product()
    }

    /// A factor on the time that even groups would take.
    fn skew(&self, exposure: Exposure) -> f32 {
        let Exposure { split_groups, uneven_pairs, swapped, narrow, overrated } = exposure;
        1.0 + self.split_groups * split_groups
            + self.uneven_pairs * uneven_pairs
            + self.swapped_groups * swapped
            + self.narrow_groups * narrow
            + self.overrated_groups * overrated
    }

    /// The time that memory takes, if the multiprocessors keep it as busy as they can.
    fn memory(&self, work: &Workload) -> f32 {
        let tiling = &work.kernel.tiling;
        let unevenness = work.tiles_per_sm * work.sms / work.tiles - 1.0;
        let is_crowded = work.kernel.tiling.cluster.size() > 2
            && work.tiles_per_sm > (work.tiles / work.sms).ceil();
        let stages_per_sm =
            (work.kernel.stages * tiling.slices()) as f32 * work.tiles_per_sm / work.turns;
        let slowdown = self.read_slowdown
            + match work.is_guess {
                true => self.uneven_grouped_reads * unevenness,
                false => {
                    self.uneven_reads * unevenness
                        + self.shallow_reads / stages_per_sm
                        + if tiling.is_swapped { self.swapped_reads } else { 0.0 }
                        + if tiling.is_compact { 0.0 } else { self.exclusive_reads }
                }
            }
            + self.four_bit_reads(work)
            + if is_crowded { self.crowded_reads } else { 0.0 }
            + if work.reads_weights_once { 0.0 } else { self.repeated_reads };
        CLOCKS_PER_MICROSECOND
            * (work.read_microseconds * slowdown + work.write_microseconds * self.write_slowdown)
    }

    fn four_bit_reads(&self, work: &Workload) -> f32 {
        let (kernel, sharers) = (&work.kernel, work.tiles_per_sm / work.turns);
        let open_rows = (sharers * kernel.tiling.rows() as f32 / 128.0 - 1.0).max(0.0);
        match kernel.four_bit_weights {
            Some(_) if kernel.tiling.is_deep => {
                self.fp4_deep_reads + self.fp4_open_rows * open_rows
            }
            Some(_) if work.is_guess && kernel.tiling.is_swapped => {
                self.fp4_reads + self.fp4_open_rows * open_rows
            }
            Some(_) => self.fp4_reads,
            None => 0.0,
        }
    }

    /// One stage of the busiest block, which may share its multiprocessor with another.
    fn stage(&self, work: &Workload) -> f32 {
        let (kernel, sharers) = (&work.kernel, work.tiles_per_sm / work.turns);
        let steps = (work.critical_slabs / kernel.tiling.warpgroups as f32).max(1.0);
        let cols = work.cols;
        let chain = match kernel.is_promoted {
            false if kernel.has_four_bit_rows() => {
                self.fp4_16_step + self.fp4_16_step_column * cols
            }
            false => self.unscaled_step,
            true if kernel.has_four_bit_rows() => self.fp4_step + self.fp4_step_column * cols,
            true => {
                let promotion = match kernel.promotes_by_column() {
                    true if kernel.has_registers_for_scale_products() => self.prepared_promotion,
                    true => self.column_promotion,
                    false => self.promotion,
                };
                steps
                    * (2.0 * cols
                        + promotion * cols / 2.0
                        + self.scaled_step * kernel.col_steps() as f32)
            }
        };
        let is_pair = kernel.tiling.cluster.shares_an_operand();
        let refill = self.refill + if is_pair { self.pair_refill } else { 0.0 };
        let quantizing = match kernel.quantizer_warps() {
            0 => 0.0,
            warps => (self.quantized_stage + self.quantized_token * cols) / warps as f32,
        };
        let converting = match kernel.conversion {
            Some(W4a8) => work.critical_slabs * (self.fp4_slab + self.fp4_column * cols),
            Some(W4a16) => work.critical_slabs * (self.fp4_16_slab + self.fp4_16_column * cols),
            Some(Restated) => self.fp4_restated_stage,
            None => 0.0,
        };
        let restating =
            if kernel.conversion == Some(Restated) { self.fp4_restated_extra } else { 0.0 };
        let depth = match kernel.conversion {
            Some(W4a8) if kernel.tiling.is_deep => self.fp4_deep,
            Some(W4a16) if kernel.tiling.is_deep => self.fp4_16_deep,
            _ => 1.0,
        };
        let limits = [
            sharers * converting * depth,
            sharers * tensor_clocks(work, work.critical_slabs),
            sharers * shared_lines(work, work.critical_slabs) * self.shared_line,
            sharers * (work.fetched_bytes * self.fetched_line + work.cold_bytes * self.cold_line)
                / 128.0,
            chain * depth,
            quantizing,
            refill / ((kernel.stages - 1) * kernel.tiling.slices()) as f32,
        ];
        let waiting = match kernel.tiling.cluster {
            Cluster::SharedRows if !kernel.is_promoted => self.unpromoted_shared_rows_stage,
            Cluster::SharedRows if work.has_warm_rows => {
                self.shared_rows_stage + self.shared_warm_rows_stage
            }
            Cluster::SharedRows => self.shared_rows_stage,
            Cluster::SharedCols => self.shared_cols_stage,
            Cluster::Single | Cluster::SplitK(_) => 0.0,
        };
        (soft_max(limits, self.stage_sharpness) + waiting + restating)
            * if is_pair && work.is_guess { 1.0 + self.grouped_pair } else { 1.0 }
    }

    fn epilogue(&self, work: &Workload) -> f32 {
        let (slabs, stores) = (work.critical_slabs, work.stores_per_slab());
        let cols = work.cols;
        match work.kernel.epilogue {
            Epilogue::Staged { .. } => {
                let all_products =
                    work.turns * work.stages_per_tile * tensor_clocks(work, work.critical_slabs);
                let write_share = CLOCKS_PER_MICROSECOND * work.write_microseconds / all_products;
                let per_box = match work.kernel.stages_all_output() {
                    true => self.staged_box,
                    false => self.recycled_box + self.backed_up_box * write_share.min(1.0),
                };
                let per_byte = self.staged_byte
                    + if work.kernel.epilogue.adds_to_output() { self.added_byte } else { 0.0 };
                slabs
                    * (stores * per_box / 2.0 + cols * work.kernel.output.size() as f32 * per_byte)
            }
            Epilogue::Gated => self.gated_slab * slabs,
            Epilogue::Direct => slabs * stores * self.direct_store,
            Epilogue::Transposed => slabs * stores * self.fp4_store,
            Epilogue::SplitK => {
                self.exchange + slabs * (cols * self.exchanged_column + stores * self.direct_store)
            }
        }
    }
}

fn tensor_clocks(work: &Workload, slabs: f32) -> f32 {
    2.0 * slabs * col_lines(work)
}

fn col_lines(work: &Workload) -> f32 {
    work.cols * work.kernel.slice_bytes[1].div_ceil(128) as f32
}

fn shared_lines(work: &Workload, slabs: f32) -> f32 {
    let kernel = &work.kernel;
    let scale_reads =
        if kernel.promotes_by_column() { work.cols / kernel.tiling.row_steps as f32 } else { 0.0 };
    slabs * (64.0 * kernel.col_steps() as f32 + col_lines(work) + scale_reads)
        + work.stage_bytes / 128.0
}
