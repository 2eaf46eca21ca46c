//! The buffers between the steps of a layer, and the two products on them.

use super::Layer;
use crate::format::{Factor, SCALE_BLOCK, Scales};
use crate::ops::gemm::{Feed, GatedOutput, GemmJob, Grouping, Groups, Product, RowForm, TokenFeed};
use crate::tensor::Matrices;
use crate::{DType, Format};

/// Elements that every row is padded to, for vector stores and TMA.
pub(crate) const ROW_PADDING: usize = 16;
const BUFFER_ALIGNMENT: usize = 256;

/// The kernels of a layer. Each chain ends with the one that combines the results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Chain {
    /// Sort and gather, the first product, the activation and the second product.
    Unfused,
    /// The first product activates its results.
    Fused,
    /// It also gathers its rows, so each token is stored only once.
    Gathering,
    /// Only the two products, on unsorted slots. They quantize and activate what they read.
    Short,
}

impl Chain {
    fn is_gated(self) -> bool {
        matches!(self, Self::Fused | Self::Gathering)
    }
}

/// FP8 rows with a scale for each 128 values.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QuantizedRows {
    pub values: Matrices,
    pub scales: Matrices,
}

/// Where each expert's rows start. The layer itself packs them with no padding.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placement {
    pub rows: usize,
    /// Rows in one matrix of scales.
    pub matrix_rows: usize,
    /// A power of two that each expert's share of the rows is rounded up to.
    pub alignment: usize,
    /// The share of an expert without slots.
    pub least_rows: usize,
}

/// Each slot of a local expert has one row in the last four buffers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Workspace {
    pub chain: Chain,
    pub placement: Placement,
    /// The address of a `u32` for each slot: its row, or more than any row.
    pub slot_rows: u64,
    /// The address of a `u32` for each row: its token. Zero unless the first product gathers.
    pub row_tokens: u64,
    /// The address of the `u32`s at which the experts' rows start, and of their end.
    pub offsets: u64,
    pub gathered: QuantizedRows,
    /// Gates and ups. Absent from memory when the first product activates them itself.
    pub projected: Matrices,
    pub activated: QuantizedRows,
    pub results: Matrices,
}

/// Hands out consecutive buffers that have one row for each slot.
#[derive(Clone, Copy)]
struct Arena {
    next: u64,
    rows: usize,
}

impl Arena {
    fn bytes(&mut self, bytes: usize) -> u64 {
        let address = self.next;
        self.next += bytes.next_multiple_of(BUFFER_ALIGNMENT) as u64;
        address
    }

    fn matrix(&mut self, dtype: DType, cols: usize) -> Matrices {
        let row_stride = cols.next_multiple_of(ROW_PADDING);
        let address = self.bytes(self.rows * row_stride * dtype.size());
        Matrices::rows(address, dtype, row_stride)
    }

    /// Scales lie by column, since a GEMM fetches those of a tile's rows together.
    fn quantized(&mut self, cols: usize) -> QuantizedRows {
        let (dtype, col_stride) = (DType::F32, self.rows);
        let address = self.bytes(self.rows * cols.div_ceil(SCALE_BLOCK) * dtype.size());
        let scales = Matrices { address, dtype, batch_stride: 0, row_stride: 1, col_stride };
        QuantizedRows { values: self.matrix(DType::E4M3, cols), scales }
    }

    /// One row for each token. Scales lie by row, since a tile's tokens are far apart.
    fn tokens(&mut self, layer: &Layer) -> QuantizedRows {
        let mut matrix = |dtype: DType, cols: usize| {
            Matrices::rows(self.bytes(layer.tokens * cols * dtype.size()), dtype, cols)
        };
        QuantizedRows {
            values: matrix(DType::E4M3, layer.hidden),
            scales: matrix(DType::F32, layer.hidden / SCALE_BLOCK),
        }
    }
}

impl Workspace {
    /// Lays the buffers out from an aligned `address`, and returns how many bytes they take.
    pub fn at(address: u64, layer: &Layer, chain: Chain) -> (Self, usize) {
        let (rows, gathers) = (layer.slots(), chain == Chain::Gathering);
        let mut arena = Arena { next: address, rows };
        let slot_rows = arena.bytes(rows * size_of::<u32>());
        let row_tokens = if gathers { arena.bytes(rows * size_of::<u32>()) } else { 0 };
        let offsets = arena.bytes((layer.experts + 1) * size_of::<u32>());
        let activated = arena.quantized(layer.intermediate);
        let mut reused = arena;
        let gathered = if gathers { arena.tokens(layer) } else { arena.quantized(layer.hidden) };
        let projected =
            arena.matrix(DType::F32, if chain.is_gated() { 0 } else { 2 * layer.intermediate });
        // The results take the place of what the activation has used up, if it comes before them.
        if chain == Chain::Short {
            reused = arena;
        }
        let results = reused.matrix(DType::BF16, layer.hidden);
        let placement = Placement { rows, matrix_rows: rows.max(1), alignment: 1, least_rows: 0 };
        let workspace = Self {
            chain,
            placement,
            slot_rows,
            row_tokens,
            offsets,
            gathered,
            projected,
            activated,
            results,
        };
        (workspace, (arena.next.max(reused.next) - address) as usize)
    }

    pub fn gate_up_job(&self, layer: &Layer) -> GemmJob {
        let gated = self
            .chain
            .is_gated()
            .then_some(GatedOutput { gating: layer.gating, scales: self.activated.scales });
        let out = if gated.is_some() { self.activated.values } else { self.projected };
        let tokens = match self.chain {
            Chain::Unfused | Chain::Fused => None,
            Chain::Gathering => Some(TokenFeed {
                table: self.row_tokens,
                ..TokenFeed::new(Feed::Gather, self.gathered.values)
            }),
            Chain::Short => {
                let x = layer.x.values;
                Some(TokenFeed {
                    rows_per_token: layer.top_k,
                    ..TokenFeed::new(Feed::Quantize(x.dtype), x)
                })
            }
        };
        let shape = [2 * layer.intermediate, layer.hidden];
        GemmJob {
            gated,
            tokens,
            ..self.job(layer, (self.gathered, layer.gate_up), shape, out, false)
        }
    }

    /// The kernels since the groups were written have all waited for that before they let the next one start.
    pub fn down_job(&self, layer: &Layer) -> GemmJob {
        let activation =
            TokenFeed { gating: layer.gating, ..TokenFeed::new(Feed::Activate, self.projected) };
        let (tokens, shape) = (
            (self.chain == Chain::Short).then_some(activation),
            [layer.hidden, layer.intermediate],
        );
        GemmJob {
            tokens,
            ..self.job(layer, (self.activated, layer.down), shape, self.results, true)
        }
    }

    fn job(
        &self,
        layer: &Layer,
        (a, b): (QuantizedRows, Factor),
        [n, k]: [usize; 2],
        out: Matrices,
        is_settled: bool,
    ) -> GemmJob {
        let a = Factor { values: a.values, scales: Some(Scales::of(a.scales, Format::FP8_TOKEN)) };
        let (form, entries, first_label) =
            match layer.slot_ids().filter(|_| self.chain == Chain::Short) {
                Some(ids) => (RowForm::Labels, ids, layer.first_expert),
                None => (RowForm::Offsets, Matrices::rows(self.offsets, DType::I32, 0), 0),
            };
        let groups = Groups {
            form,
            entries,
            first_label,
            alignment: 1,
            zeros_alignment: 1,
            expected_total: layer.expected_rows,
            is_settled,
            is_shuffled: true,
        };
        let product = Product::plain([layer.experts, layer.slots(), n, k], a, b, out);
        GemmJob { grouping: Grouping::Rows(groups), ..product.job() }
    }
}
