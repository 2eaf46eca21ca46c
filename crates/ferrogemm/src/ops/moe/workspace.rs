//! The buffers between the steps of a layer, and the two products on them.

use super::layer::Layer;
use super::rows::{RowFormat, Rows};
use crate::DType;
use crate::format::{Factor, MX_BLOCK, PER_WORD, SCALE_BLOCK};
use crate::ops::activate::Activating;
use crate::ops::gemm::{Feed, GatedOutput, GemmJob, Grouping, Groups, Product, RowForm, TokenFeed};
use crate::tensor::Matrices;

/// Elements that every row is padded to, for vector stores and TMA.
pub(crate) const ROW_PADDING: usize = 16;
const BUFFER_ALIGNMENT: usize = 256;

/// The kernels of a layer. Unless that is dense, one more combines the results.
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

    /// Otherwise each slot has the row of its own number.
    pub fn is_sorted(self, layer: &Layer) -> bool {
        self != Self::Short && !layer.is_dense
    }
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
    /// The address of a shared expert's own buffers.
    pub shared_buffers: u64,
    pub gathered: Rows,
    /// Gates and ups. Absent from memory when the first product activates them itself.
    pub projected: Matrices,
    pub activated: Rows,
    /// A shared expert has a row for each token after those of the slots.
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

    fn rows(&mut self, format: RowFormat, cols: usize) -> Rows {
        let (dtype, count, [row_stride, col_stride]) = match format {
            RowFormat::Plain(_) => (DType::F32, 0, [0, 0]),
            // A GEMM fetches the scales of a tile's rows together.
            RowFormat::Fp8 => (DType::F32, cols.div_ceil(SCALE_BLOCK), [1, self.rows]),
            // It fetches these a word at a time.
            RowFormat::Mxfp8 => {
                let count = cols.div_ceil(MX_BLOCK).next_multiple_of(PER_WORD);
                (DType::E8M0, count, [count, 1])
            }
        };
        let address = self.bytes(self.rows * count * dtype.size());
        let scales = Matrices { address, dtype, batch_stride: 0, row_stride, col_stride };
        Rows { format, values: self.matrix(format.element(), cols), scales }
    }

    /// One row for each token. Scales lie by row, since a tile's tokens are far apart.
    fn tokens(&mut self, layer: &Layer) -> Rows {
        let mut matrix = |dtype: DType, cols: usize| {
            Matrices::rows(self.bytes(layer.tokens * cols * dtype.size()), dtype, cols)
        };
        Rows {
            format: RowFormat::Fp8,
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
        let activated = arena.rows(layer.down.rows, layer.intermediate);
        let mut reused = arena;
        let gathered_cols = if layer.reads_tokens_in_place() { 0 } else { layer.hidden };
        let gathered = if gathers {
            arena.tokens(layer)
        } else {
            arena.rows(layer.gate_up.rows, gathered_cols)
        };
        let projected_cols = if chain.is_gated() { 0 } else { layer.projected_cols() };
        let projected = arena.matrix(layer.projected_type, projected_cols);
        // The results take the place of what the activation has used up, if it comes before them.
        if chain == Chain::Short {
            reused = arena;
        }
        reused.rows = rows + if layer.shared.is_some() { layer.tokens } else { 0 };
        let results = match layer.is_dense {
            true => layer.out,
            false => reused.matrix(layer.result_type(), layer.hidden),
        };
        let shared_buffers = arena.next.max(reused.next);
        let shared_bytes = layer
            .shared
            .as_ref()
            .map_or(0, |shared| Self::at(0, &layer.of_shared(shared), Chain::Unfused).1);
        let placement = Placement { rows, matrix_rows: rows.max(1), alignment: 1, least_rows: 0 };
        let workspace = Self {
            chain,
            placement,
            slot_rows,
            row_tokens,
            offsets,
            shared_buffers,
            gathered,
            projected,
            activated,
            results,
        };
        (workspace, (shared_buffers - address) as usize + shared_bytes)
    }

    /// The buffers of the shared expert, given as a layer of its own.
    pub fn of_shared(&self, shared: &Layer) -> Self {
        let address = self.results.address_of(0, self.placement.rows, 0);
        let results = Matrices { address, ..self.results };
        Self { results, ..Self::at(self.shared_buffers, shared, Chain::Unfused).0 }
    }

    /// Rows that need no table take a quicker kernel, with the same bits.
    pub fn dense_activation(&self, layer: &Layer) -> Option<Activating> {
        let (shape, gating) = ([1, layer.tokens, layer.intermediate], layer.gating());
        let from = |col: u32| self.projected.window([0, 0, col as usize], shape);
        let has_halves = layer.activation.is_gated() && !layer.is_interleaved;
        let has_no_padding = layer.intermediate.is_multiple_of(ROW_PADDING);
        (layer.is_dense && has_halves && has_no_padding).then(|| Activating {
            shape,
            gate: from(gating.first_gate),
            up: from(gating.first_up),
            activation: layer.activation,
            limit: layer.limit,
            out: self.activated.values,
            scales: self.activated.factor().scales.map(|scales| scales.entries),
        })
    }

    pub fn gate_up_job(&self, layer: &Layer) -> GemmJob {
        let gated = self
            .chain
            .is_gated()
            .then_some(GatedOutput { gating: layer.gating(), scales: self.activated.scales });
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
        let in_place = layer.reads_tokens_in_place();
        let a = if in_place { layer.x } else { self.gathered.factor() };
        let shape = [layer.projected_cols(), layer.hidden];
        GemmJob { gated, tokens, ..self.job(layer, (a, layer.gate_up.weights), shape, out, false) }
    }

    /// The kernels since the groups were written have all waited for that before they let the next one start.
    pub fn down_job(&self, layer: &Layer) -> GemmJob {
        let activation =
            TokenFeed { gating: layer.gating(), ..TokenFeed::new(Feed::Activate, self.projected) };
        let (tokens, shape) = (
            (self.chain == Chain::Short).then_some(activation),
            [layer.hidden, layer.intermediate],
        );
        GemmJob {
            tokens,
            follows_activation: layer.is_dense && self.chain == Chain::Unfused,
            ..self.job(
                layer,
                (self.activated.factor(), layer.down.weights),
                shape,
                self.results,
                true,
            )
        }
    }

    fn job(
        &self,
        layer: &Layer,
        (a, b): (Factor, Factor),
        [n, k]: [usize; 2],
        out: Matrices,
        is_settled: bool,
    ) -> GemmJob {
        let product = Product::plain([layer.experts, layer.slots(), n, k], a, b, out);
        if layer.is_dense {
            return product.job();
        }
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
        GemmJob { grouping: Grouping::Rows(groups), ..product.job() }
    }
}
