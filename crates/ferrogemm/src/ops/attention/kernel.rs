//! The attention kernels: their tilings, sizes and source.

use std::fmt;

use super::parameters::{hopper, portable};
use crate::DType;
use crate::jit::KernelSpec;
use crate::kernel::source::{Constants, Source};
use crate::kernel::strided::Strided;
use crate::kernel::wgmma::Wgmma;

/// How a block divides its work. No choice changes the order of a row's sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionTiling {
    /// Whether it is for `attention/sm80.cuh` instead of `attention/sm90.cuh`.
    pub is_portable: bool,
    /// 64 or 128.
    pub head_size: u32,
    /// Queries in a tile.
    pub rows: u32,
    /// Consumer warps.
    pub warps: u32,
    /// Tiles of keys or of values in shared memory.
    pub stages: u32,
    /// Whether the portable kernel reads the queries from shared memory once, not at each step.
    pub queries_in_registers: bool,
    /// The blocks that a multiprocessor's registers must hold.
    pub blocks_per_sm: u32,
    /// A multiprocessor's time for one tile, relative to the tilings that it competes with.
    pub cost: u32,
}

/// Whether portable, head size, rows, warps, stages, queries in registers, blocks and cost.
type Listed = (bool, u32, u32, u32, u32, bool, u32, u32);

const TILINGS: &[Listed] = &[
    (false, 64, 64, 4, 8, false, 1, 65),
    (false, 64, 128, 8, 8, false, 1, 100),
    (false, 64, 192, 12, 8, false, 1, 120),
    (false, 128, 64, 4, 6, false, 1, 68),
    (false, 128, 128, 8, 5, false, 1, 100),
    (true, 64, 64, 4, 4, true, 4, 56),
    (true, 64, 128, 8, 4, true, 2, 100),
    (true, 128, 64, 4, 4, true, 2, 66),
    (true, 128, 128, 8, 4, true, 1, 120),
    (true, 128, 128, 4, 4, false, 2, 100),
    (true, 128, 256, 8, 4, false, 1, 210),
];

impl AttentionTiling {
    /// All that one kernel has for a head size.
    pub fn all(is_portable: bool, head_size: u32) -> impl Iterator<Item = Self> {
        let listed =
            TILINGS.iter().filter(move |entry| (entry.0, entry.1) == (is_portable, head_size));
        listed.map(
            move |&(_, _, rows, warps, stages, queries_in_registers, blocks_per_sm, cost)| Self {
                is_portable,
                head_size,
                rows,
                warps,
                stages,
                queries_in_registers,
                blocks_per_sm,
                cost,
            },
        )
    }

    /// Whether it is worth having on a GPU that gives a block this much shared memory.
    pub fn suits(&self, shared_bytes: u32) -> bool {
        if self.rows == 16 * self.warps {
            return self.shared_bytes() <= shared_bytes;
        }
        // Two slabs for each warp halve the reads of shared memory, but leave few warps to hide
        // the softmax. That pays only on the large cards, whose tensor cores outrun those reads.
        shared_bytes > 100 << 10 && self.blocks_per_sm * self.shared_bytes() <= shared_bytes
    }

    pub(crate) fn keys(&self) -> u32 {
        if self.is_portable { 64 } else { 128 }
    }

    pub(crate) fn threads(&self) -> u32 {
        // Only a whole warpgroup can give its registers to the others.
        let producers = match self.registers() {
            _ if self.is_portable => 0,
            None => 1,
            Some(_) => 4,
        };
        32 * (self.warps + producers)
    }

    /// Of a consumer thread and of a producer, where an even share is too few.
    fn registers(&self) -> Option<[u32; 2]> {
        match self.warps {
            8 => Some([232, 40]),
            12 => Some([160, 32]),
            _ => None,
        }
    }

    pub(crate) fn shared_bytes(&self) -> u32 {
        let (row_bytes, operand_rows) = (2 * self.head_size, self.stages * self.keys());
        if self.is_portable {
            let note_bytes = if self.head_size == 128 { 16 } else { 0 };
            return (self.rows + operand_rows) * row_bytes + note_bytes;
        }
        // Two tiles of queries with a description each, two barriers for each slot, and the producer's.
        2 * (self.rows * row_bytes + 32)
            + operand_rows * row_bytes
            + (2 * (2 + self.stages) + 1) * 8
    }
}

impl fmt::Display for AttentionTiling {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}x{}_warps{}", self.rows, self.keys(), self.warps)
    }
}

/// A kernel of `attention/`. Lengths, strides, heads and masks are run-time values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionKernel {
    /// How it divides its work.
    pub tiling: AttentionTiling,
    /// FP16 or BF16.
    pub element: DType,
    /// Whether the scale is negative.
    pub negates: bool,
}

impl KernelSpec for AttentionKernel {
    fn name(&self) -> String {
        let AttentionTiling { head_size, rows, is_portable, .. } = self.tiling;
        let kind = if is_portable { "portable_attention" } else { "attention" };
        format!("ferrogemm_{kind}_{}_d{head_size}_{rows}x{}", self.element, self.tiling.keys())
    }

    fn shared_bytes(&self) -> u32 {
        self.tiling.shared_bytes()
    }

    fn source(&self) -> String {
        let tiling = &self.tiling;
        let [consumer_registers, producer_registers] = tiling.registers().unwrap_or_default();
        let constants: &Constants<'_> = &[
            ("is_portable", &tiling.is_portable),
            ("head_size", &tiling.head_size),
            ("tile_rows", &tiling.rows),
            ("tile_keys", &tiling.keys()),
            ("stages", &tiling.stages),
            ("queries_in_registers", &tiling.queries_in_registers),
            ("negates", &self.negates),
            ("threads", &tiling.threads()),
            ("shared_bytes", &tiling.shared_bytes()),
        ];
        let (types, source) =
            ([("Element", Some(self.element))], Source::new().declare::<Strided>());
        let (source, body) = if tiling.is_portable {
            let source = source.declare::<portable::Parameters>().include("attention/sm80");
            (source.config("Config", &types, constants, ""), "portable_attention<Config>")
        } else {
            let score = Wgmma {
                input: self.element,
                cols: tiling.keys(),
                a_in_registers: false,
                a_is_k_major: true,
                b_is_k_major: true,
            };
            let add_values = Wgmma {
                cols: tiling.head_size,
                a_in_registers: true,
                b_is_k_major: false,
                ..score
            };
            let members = format!(
                "\n{}\n{}",
                score.member_function("score"),
                add_values.member_function("add_values")
            );
            let registers: &Constants<'_> = &[
                ("consumer_registers", &consumer_registers),
                ("producer_registers", &producer_registers),
            ];
            let source = source.declare::<hopper::Parameters>().include("attention/sm90");
            (
                source.config("Config", &types, &[constants, registers].concat(), &members),
                "hopper_attention<Config>",
            )
        };
        source.finish(&self.name(), tiling.threads(), tiling.blocks_per_sm, body)
    }
}
