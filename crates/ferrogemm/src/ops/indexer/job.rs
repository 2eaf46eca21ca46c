//! The form that validation reduces an indexer's inputs to.

use crate::page_table::Pages;
use crate::tensor::Matrices;

/// Queries come in sequences of `steps` rows. Ranged keys make one sequence.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scoring {
    pub sequences: usize,
    pub steps: usize,
    pub heads: usize,
    pub head_size: usize,
    /// The first sequence's `[steps, heads, head_size]`.
    pub q: Matrices,
    pub q_sequence_stride: usize,
    /// Words of E8M0 scales by sequence, step and head, if the queries and keys are MXFP8 or FP4.
    pub q_scales: Option<Matrices>,
    pub weights: Matrices,
    pub store: Store,
    pub ranges: Ranges,
    pub ids: Option<Matrices>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Store {
    /// The `bounds` are each step's start and end.
    Matrix {
        values: Matrices,
        scales: Matrices,
        bounds: [Matrices; 2],
    },
    Pages {
        address: u64,
        step_bytes: usize,
        pages: Pages,
    },
}

/// How a kernel finds a row's keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum StoreKind {
    Ranged,
    Paged,
    Csr,
}

impl Store {
    pub fn kind(&self) -> StoreKind {
        match self {
            Self::Matrix { .. } => StoreKind::Ranged,
            Self::Pages { pages: Pages { offsets: None, .. }, .. } => StoreKind::Paged,
            Self::Pages { .. } => StoreKind::Csr,
        }
    }
}

/// What limits the rows' keys, besides the store's own bounds or lengths.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ranges {
    /// With one end for a whole sequence: how far its first row falls short of that.
    pub shortfall: Option<usize>,
    /// No range ends later than this.
    pub keys: usize,
    /// No range is longer than this.
    pub longest: usize,
}

impl Ranges {
    pub fn new(shortfall: Option<usize>, keys: usize) -> Self {
        Self { shortfall, keys, longest: keys }
    }
}

/// Where the logits go.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Logits {
    pub out: Matrices,
    pub cols: usize,
    pub is_relative: bool,
    pub fills: bool,
}

/// Where the chosen keys go.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Selection {
    pub out: Matrices,
    pub k: usize,
    pub is_physical: bool,
    /// The most rows whose logits fit in the scratch budget.
    pub chunk_rows: usize,
}

impl Scoring {
    pub fn rows(&self) -> usize {
        self.sequences * self.steps
    }

    /// The length of a row of temporary logits, which are read four at a time.
    pub fn scratch_cols(&self) -> usize {
        self.ranges.longest.next_multiple_of(4)
    }

    /// Consecutive pieces of at most `most` rows, each with its first row. A piece is either whole
    /// sequences or a part of one. There must be rows.
    pub fn chunks(&self, most: usize) -> impl Iterator<Item = (usize, Self)> {
        let (sequences, steps) = ((most / self.steps).max(1), most.min(self.steps));
        (0..self.sequences).step_by(sequences).flat_map(move |sequence| {
            (0..self.steps).step_by(steps).map(move |step| {
                let chunk = Self {
                    sequences: sequences.min(self.sequences - sequence),
                    steps: steps.min(self.steps - step),
                    ..self.starting_at(sequence, step)
                };
                (sequence * self.steps + step, chunk)
            })
        })
    }

    fn starting_at(&self, sequence: usize, step: usize) -> Self {
        let from = |stack: Matrices, row, col| Matrices {
            address: stack.address_of(0, row, col),
            ..stack
        };
        let mut rest = *self;
        rest.q.address = self.query(sequence, step).address;
        rest.q_scales = (self.q_scales)
            .map(|words| Matrices { address: words.address_of(sequence, step, 0), ..words });
        rest.weights = from(self.weights, sequence * self.steps + step, 0);
        rest.ranges.shortfall = self.ranges.shortfall.map(|shortfall| shortfall - step);
        rest.ids = self.ids.map(|ids| from(ids, 0, sequence));
        match &mut rest.store {
            Store::Matrix { bounds, .. } => *bounds = bounds.map(|side| from(side, 0, step)),
            Store::Pages { pages, .. } => *pages = pages.starting_at(sequence, step),
        }
        rest
    }

    /// One row's `[heads, head_size]`.
    pub fn query(&self, sequence: usize, step: usize) -> Matrices {
        let address = self.q.address_of(step, 0, 0) + (sequence * self.q_sequence_stride) as u64;
        Matrices { address, ..self.q }
    }
}
