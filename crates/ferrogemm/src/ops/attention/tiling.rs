//! The ways in which a block of an attention kernel can divide its work.

use std::fmt;

use super::job::{CacheFormat, JOINED_SIZE, LATENT_SIZE};
use crate::kernel::{BARRIER_BYTES, LINE_BYTES, WARP_SIZE};

const LATENT: u32 = JOINED_SIZE as u32;
/// A tile's description in shared memory.
const TILE_NOTE_BYTES: u32 = 48;

/// How a block divides its work. Of those for one path and head size, only that for
/// [few rows](Self::has_few_rows) has another order of a row's sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionTiling {
    /// Whether it uses `mma.sync` instead of wgmma.
    pub is_portable: bool,
    /// Whether it copies row by row. Only then can it read caches, pack heads and split keys.
    pub gathers: bool,
    /// Of queries and keys.
    pub head_size: u32,
    /// Queries in a tile.
    pub rows: u32,
    /// Keys in a step.
    pub keys: u32,
    /// The warps that multiply.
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

const fn mapped(head_size: u32, [rows, keys]: [u32; 2], stages: u32, cost: u32) -> AttentionTiling {
    AttentionTiling {
        is_portable: false,
        gathers: false,
        head_size,
        rows,
        keys,
        warps: rows / 16,
        stages,
        queries_in_registers: false,
        blocks_per_sm: 1,
        cost,
    }
}

const fn gathering(head_size: u32, tile: [u32; 2], stages: u32) -> AttentionTiling {
    AttentionTiling { gathers: true, ..mapped(head_size, tile, stages, 0) }
}

const fn clustered(head_size: u32) -> AttentionTiling {
    AttentionTiling { warps: 4, blocks_per_sm: 2, ..gathering(head_size, [16, 64], 3) }
}

const fn portable(
    head_size: u32,
    rows: u32,
    warps: u32,
    blocks: u32,
    cost: u32,
) -> AttentionTiling {
    AttentionTiling {
        is_portable: true,
        warps,
        queries_in_registers: rows == 16 * warps,
        blocks_per_sm: blocks,
        ..mapped(head_size, [rows, 64], 4, cost)
    }
}

const fn portable_gathering(
    head_size: u32,
    [rows, keys]: [u32; 2],
    blocks: u32,
) -> AttentionTiling {
    let queries_in_registers = head_size <= 128;
    AttentionTiling {
        gathers: true,
        keys,
        queries_in_registers,
        ..portable(head_size, rows, 4, blocks, 0)
    }
}

const TILINGS: &[AttentionTiling] = &[
    mapped(64, [64, 128], 8, 65),
    mapped(64, [128, 128], 8, 100),
    mapped(64, [192, 128], 8, 120),
    mapped(96, [64, 128], 6, 68),
    mapped(96, [128, 128], 5, 100),
    mapped(128, [64, 128], 6, 68),
    mapped(128, [128, 128], 5, 100),
    mapped(192, [64, 80], 5, 68),
    mapped(192, [128, 80], 4, 100),
    mapped(256, [64, 48], 6, 68),
    mapped(256, [128, 48], 4, 100),
    AttentionTiling { warps: 8, ..gathering(64, [16, 128], 5) },
    AttentionTiling { warps: 8, ..gathering(128, [16, 128], 4) },
    clustered(64),
    clustered(128),
    gathering(64, [64, 128], 10),
    gathering(64, [128, 128], 10),
    gathering(96, [64, 128], 6),
    gathering(96, [128, 128], 5),
    gathering(128, [64, 128], 6),
    gathering(128, [128, 128], 5),
    gathering(192, [64, 80], 5),
    gathering(192, [128, 80], 4),
    gathering(256, [64, 48], 6),
    gathering(256, [128, 48], 4),
    AttentionTiling { warps: 8, ..gathering(LATENT, [16, 64], 3) },
    AttentionTiling { warps: 12, ..gathering(LATENT, [64, 32], 6) },
    portable(64, 64, 4, 4, 56),
    portable(64, 128, 8, 2, 100),
    portable(128, 64, 4, 2, 66),
    portable(128, 128, 8, 1, 120),
    portable(128, 128, 4, 2, 100),
    portable(128, 256, 8, 1, 210),
    portable_gathering(64, [64, 64], 3),
    portable_gathering(96, [64, 64], 2),
    portable_gathering(128, [64, 64], 2),
    portable_gathering(192, [64, 32], 2),
    portable_gathering(256, [64, 32], 2),
    portable_gathering(LATENT, [16, 32], 2),
];

impl AttentionTiling {
    /// All that one path has for a head size.
    pub fn all(is_portable: bool, head_size: u32) -> impl Iterator<Item = Self> {
        let is_wanted = move |of: &Self| (of.is_portable, of.head_size) == (is_portable, head_size);
        TILINGS.iter().copied().filter(is_wanted)
    }

    /// Whether it is worth having on a GPU that gives a block this much shared memory.
    pub fn suits(&self, shared_bytes: u32) -> bool {
        let needed = self.shared_bytes(CacheFormat::ScaledFp8);
        if self.rows <= 16 * self.warps {
            return needed <= shared_bytes;
        }
        // Two slabs for each warp halve the reads of shared memory, but leave few warps to hide
        // the softmax. That pays only on the large cards, whose tensor cores outrun those reads.
        shared_bytes > 100 << 10 && self.blocks_per_sm * needed <= shared_bytes
    }

    pub(crate) fn is_latent(&self) -> bool {
        self.head_size == LATENT
    }

    /// Whether its warps divide each step's keys, which changes the order of the sums. It takes no
    /// indices, and only E4M3 unless it [is clustered](Self::is_clustered).
    pub fn has_few_rows(&self) -> bool {
        self.rows == 16 && !self.is_portable
    }

    /// Whether a cluster takes each tile. It takes only 16-bit pages, and one tile for each head.
    pub fn is_clustered(&self) -> bool {
        self.has_few_rows() && self.warps == 4
    }

    pub(crate) fn uses_tma(&self) -> bool {
        !self.is_portable && !self.gathers
    }

    pub(crate) fn is_persistent(&self) -> bool {
        !self.is_portable || self.gathers
    }

    pub(crate) fn value_size(&self) -> u32 {
        match self.head_size {
            192 => 128,
            LATENT => LATENT_SIZE as u32,
            size => size,
        }
    }

    pub(crate) fn threads(&self, format: CacheFormat) -> u32 {
        // Only a whole warpgroup can give its registers to the others.
        let producers = match self.registers(format) {
            _ if self.is_clustered() => 0,
            _ if self.has_few_rows() => 1,
            _ if self.is_portable || self.is_latent() => 0,
            Some(_) if self.warps == 4 => 8,
            None if !self.gathers => 1,
            _ => 4,
        };
        WARP_SIZE * (self.warps + producers)
    }

    /// Of a consumer thread and of a producer, where an even share is too few. Or of the latent
    /// kernel's scorer and its adders.
    pub(crate) fn registers(&self, format: CacheFormat) -> Option<[u32; 2]> {
        match self.warps {
            _ if self.has_few_rows() => None,
            _ if self.is_latent() => Some([184, 160]),
            // One warpgroup cannot widen E4M3 as fast as it arrives.
            4 if format == CacheFormat::Fp8 && self.keys.is_multiple_of(32) => Some([216, 144]),
            8 if self.gathers => Some([216, 72]),
            8 => Some([232, 40]),
            12 => Some([160, 32]),
            _ => None,
        }
    }

    pub(crate) fn shared_bytes(&self, format: CacheFormat) -> u32 {
        let panels = |rows: u32, cols: u32| rows * cols.div_ceil(64) * LINE_BYTES;
        let [queries, keys] = [self.rows, self.keys].map(|rows| panels(rows, self.head_size));
        // A row's totals and its softmax.
        let result = 4 * self.head_size + 64;
        if self.is_clustered() {
            return queries + 2 * self.stages * keys + self.rows * result + BARRIER_BYTES;
        }
        let is_scaled = self.is_latent() && format == CacheFormat::ScaledFp8;
        let scales = if is_scaled { 16 * self.keys } else { 0 };
        let schedule = if self.gathers { 16 * (self.threads(format) / WARP_SIZE + 1) } else { 0 };
        let ring = |slots: u32| 2 * slots * BARRIER_BYTES;
        schedule
            + match (self.is_portable, self.is_latent()) {
                _ if self.has_few_rows() => {
                    let notes =
                        (self.stages + 1) * (queries + TILE_NOTE_BYTES) + ring(self.stages + 1);
                    let codes = self.stages * panels(self.keys, self.head_size / 2);
                    notes
                        + if self.is_latent() {
                            // The weights, two halves of the scores, and a few numbers for each row.
                            codes
                                + panels(self.rows, self.keys)
                                + 2 * self.rows * 4 * (self.keys + 8)
                                + 1024
                        } else {
                            // Values too, and eight rows of each warp's results.
                            2 * codes + self.warps * 8 * result
                        }
                }
                (true, true) => queries + 2 * (keys + scales),
                (true, false) => {
                    let note = if self.head_size == 128 && !self.gathers { 16 } else { 0 };
                    queries + 2 * (keys + panels(self.keys, self.value_size())) + note
                }
                (false, true) => {
                    let slots = self.stages * (keys + scales) + ring(self.stages);
                    // For a row, 16 columns of its query and twice three numbers of its softmax.
                    let of_rows = self.rows * (32 + 2 * 12);
                    let sources = 8 * self.keys * if is_scaled { 8 } else { 16 };
                    let notes_and_schedule = 8 * TILE_NOTE_BYTES + ring(8) + 32;
                    slots + of_rows + sources + notes_and_schedule
                }
                // Two tiles of queries with a note each, and the producer's own barrier.
                (false, false) => {
                    let slots = 2 * (queries + TILE_NOTE_BYTES) + self.stages * keys;
                    slots + ring(2 + self.stages) + BARRIER_BYTES
                }
            }
    }
}

impl fmt::Display for AttentionTiling {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = if self.gathers { "_gathering" } else { "" };
        write!(formatter, "{}x{}_warps{}{suffix}", self.rows, self.keys, self.warps)
    }
}
