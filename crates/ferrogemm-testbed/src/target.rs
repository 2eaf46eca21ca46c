//! The device that a test runs on.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fmt, panic, thread};

use ferrogemm::internals::{Cluster, KernelPath};
use ferrogemm::{DeviceSpec, Gpu, Stream};
use ferrogemm_sim::Simulator;

/// Few enough that blocks take several tiles at small sizes, and enough for the largest cluster.
const SIMULATED_SMS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Cpu,
    Sim,
    Gpu,
}

impl Kind {
    pub const ALL: &[Self] = &[Self::Cpu, Self::Sim, Self::Gpu];
    /// Where kernels run.
    pub const KERNELS: &[Self] = &[Self::Sim, Self::Gpu];
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A device and a stream of its own.
pub struct Target {
    pub kind: Kind,
    pub gpu: Option<Gpu>,
    pub stream: Stream,
}

impl Target {
    /// The seed orders the simulator's warps and asynchronous work.
    pub fn new(kind: Kind, seed: u64) -> Self {
        match kind {
            Kind::Cpu => Self::with_gpu(kind, None),
            Kind::Sim => {
                let model = env::var("FERROGEMM_SIMULATED_GPU");
                Self::simulating(model.as_deref().unwrap_or("h100"), seed)
            }
            Kind::Gpu => Self::with_gpu(kind, Some(Gpu::open(0).unwrap())),
        }
    }

    /// A simulator that poses as this model of GPU.
    pub fn simulating(model: &str, seed: u64) -> Self {
        let mut spec = DeviceSpec::named(model).unwrap();
        spec.sm_count = SIMULATED_SMS;
        let simulator = Simulator::new(spec.limited_by_environment().unwrap(), seed);
        Self::with_gpu(Kind::Sim, Some(simulator.gpu()))
    }

    pub fn with_gpu(kind: Kind, gpu: Option<Gpu>) -> Self {
        let mut target = Self { kind, gpu, stream: Stream::cpu() };
        target.stream = target.new_stream();
        target
    }

    pub fn new_stream(&self) -> Stream {
        self.gpu.as_ref().map_or(Stream::cpu(), |gpu| gpu.new_stream().unwrap())
    }

    pub fn path(&self) -> Option<KernelPath> {
        self.gpu.as_ref().map(|gpu| KernelPath::of(gpu.spec(), &self.stream.settings()))
    }

    /// Whether products take the portable kernels, which have no clusters and fuse no activation.
    pub fn is_portable(&self) -> bool {
        self.path() == Some(KernelPath::Portable)
    }

    /// The clusters of its products, besides those that divide K.
    pub fn clusters(&self) -> &'static [Cluster] {
        match self.path() {
            Some(KernelPath::Hopper) => {
                &[Cluster::Single, Cluster::SharedCols, Cluster::SharedRows]
            }
            Some(KernelPath::Blackwell) => &[Cluster::Single, Cluster::SharedCols],
            Some(KernelPath::Portable) | None => &[Cluster::Single],
        }
    }

    /// As [`Self::each`], but of six or more items the simulator takes one of each pair, unless
    /// `FERROGEMM_ALL_TILINGS=1`.
    pub fn each_or_half<T: fmt::Debug + Sync>(
        &self,
        items: impl IntoIterator<Item = T>,
        check: impl Fn(&Self, &T) + Sync,
    ) {
        let items: Vec<_> = items.into_iter().collect();
        let takes_all = self.kind != Kind::Sim
            || items.len() < 6
            || env::var_os("FERROGEMM_ALL_TILINGS").is_some_and(|flag| flag == "1");
        // The parity of the bits has no period, so it does not fall in step with nested lists.
        let is_taken = |index: usize| takes_all || index.count_ones() & 1 == 0;
        let taken = items.into_iter().enumerate().filter(|(index, _)| is_taken(*index));
        self.each(taken.map(|(_, item)| item), check);
    }

    /// Checks the items side by side, since compiling takes most of the time, and names each one
    /// that fails.
    pub fn each<T: fmt::Debug + Sync>(
        &self,
        items: impl IntoIterator<Item = T>,
        check: impl Fn(&Self, &T) + Sync,
    ) {
        let items: Vec<_> = items.into_iter().collect();
        assert!(!items.is_empty(), "nothing to check");
        let (kind, next, failures) = (self.kind, AtomicUsize::new(0), AtomicUsize::new(0));
        let simulated = self.gpu.as_ref().filter(|_| kind == Kind::Sim).map(|gpu| &gpu.spec().name);
        let fresh = |seed| {
            simulated.map_or_else(|| Self::new(kind, seed), |model| Self::simulating(model, seed))
        };
        let work = || {
            loop {
                let index = next.fetch_add(1, Ordering::Relaxed);
                let Some(item) = items.get(index) else { break };
                let run = panic::AssertUnwindSafe(|| check(&fresh(index as u64), item));
                if panic::catch_unwind(run).is_err() {
                    eprintln!("failed on {kind}: item {index}, {item:?}");
                    failures.fetch_add(1, Ordering::Relaxed);
                }
            }
        };
        let threads = thread::available_parallelism().map_or(1, usize::from).min(items.len());
        thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
        let failures = failures.into_inner();
        assert!(failures == 0, "{failures} of {} items failed", items.len());
    }
}
