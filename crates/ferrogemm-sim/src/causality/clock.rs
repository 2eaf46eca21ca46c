//! Vector clocks: how much of each warp's past lies before some point of the execution.

/// The accesses of one warp that fences and barriers can tell apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Strand {
    /// To its own block's shared memory.
    Own,
    /// To another block's.
    Peer,
    /// The writes of its `cp.async`.
    Copy,
    /// Its `mbarrier.init`.
    Init,
}

impl Strand {
    pub const ALL: [Self; 4] = [Self::Own, Self::Peer, Self::Copy, Self::Init];

    pub fn of_warp(self, warp: usize) -> usize {
        Self::ALL.len() * warp + self as usize
    }
}

/// A place in the program of one warp, which is counted across the cluster.
#[derive(Clone, Copy)]
pub struct Moment {
    pub warp: u16,
    pub strand: Strand,
    /// Starts at 1, and steps whenever the warp releases or fences.
    pub epoch: i32,
    pub pc: u32,
}

impl Moment {
    fn index(self) -> usize {
        self.strand.of_warp(self.warp.into())
    }
}

/// For each strand, its last epoch that is ordered before this point, and its last with a proxy
/// fence on the way here.
#[derive(Clone, Default)]
pub struct Clock(Vec<[i32; 2]>);

impl Clock {
    pub fn follows(&self, moment: Moment) -> bool {
        self.0.get(moment.index()).is_some_and(|&[ordered, _]| ordered >= moment.epoch)
    }

    pub fn follows_fenced(&self, moment: Moment) -> bool {
        self.0.get(moment.index()).is_some_and(|&[_, fenced]| fenced >= moment.epoch)
    }

    fn reach(&mut self, strands: usize) {
        if self.0.len() < strands {
            self.0.resize(strands, [0; 2]);
        }
    }

    pub fn include(&mut self, moment: Moment) {
        self.reach(moment.index() + 1);
        let [ordered, _] = &mut self.0[moment.index()];
        *ordered = moment.epoch.max(*ordered);
    }

    pub fn join(&mut self, other: &Self) {
        self.reach(other.0.len());
        for (own, other) in self.0.as_flattened_mut().iter_mut().zip(other.0.as_flattened()) {
            *own = (*own).max(*other);
        }
    }

    /// Only the strands that `keeps` accepts, given their warp.
    pub fn restricted(&self, keeps: impl Fn(usize, Strand) -> bool) -> Self {
        let entries = self.0.iter().enumerate();
        Self(entries.map(|(at, &entry)| if visit(at, &keeps) { entry } else { [0; 2] }).collect())
    }

    /// Puts a proxy fence after the strands that `covers` accepts.
    pub fn fence(&mut self, covers: impl Fn(usize, Strand) -> bool) {
        for (at, [ordered, fenced]) in self.0.iter_mut().enumerate() {
            if visit(at, &covers) {
                *fenced = *ordered;
            }
        }
    }
}

fn visit(index: usize, test: impl Fn(usize, Strand) -> bool) -> bool {
    test(index / Strand::ALL.len(), Strand::ALL[index % Strand::ALL.len()])
}
