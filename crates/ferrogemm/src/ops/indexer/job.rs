//! The form that validation reduces an indexer's inputs to.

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
    Matrix { values: Matrices, scales: Matrices },
    Pages { address: u64, step_bytes: usize, size: usize, count: usize, table: Matrices },
}

/// The bounds of each row's keys, by sequence and step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ranges {
    pub starts: Option<Matrices>,
    pub ends: Matrices,
    /// With one end for a whole sequence: how far its first row falls short of that.
    pub shortfall: Option<usize>,
    /// No range ends later than this.
    pub keys: usize,
    /// No range is longer than this.
    pub longest: usize,
}

impl Ranges {
    pub fn new(
        starts: Option<Matrices>,
        ends: Matrices,
        shortfall: Option<usize>,
        keys: usize,
    ) -> Self {
        Self { starts, ends, shortfall, keys, longest: keys }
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
        rest.ranges.starts = self.ranges.starts.map(|starts| from(starts, sequence, step));
        rest.ranges.ends = from(self.ranges.ends, sequence, step);
        rest.ranges.shortfall = self.ranges.shortfall.map(|shortfall| shortfall - step);
        rest.ids = self.ids.map(|ids| from(ids, 0, sequence));
        if let Store::Pages { table, .. } = &mut rest.store {
            *table = from(*table, sequence, 0);
        }
        rest
    }

    /// One row's `[heads, head_size]`.
    pub fn query(&self, sequence: usize, step: usize) -> Matrices {
        let address = self.q.address_of(step, 0, 0) + (sequence * self.q_sequence_stride) as u64;
        Matrices { address, ..self.q }
    }
}
