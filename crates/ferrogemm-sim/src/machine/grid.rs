//! A launch: the rules it must meet, and the order in which its clusters run.

use std::array::from_fn;
use std::collections::VecDeque;

use super::scheduler::Scheduler;
use crate::fault::{Result, bail, ensure};
use crate::kernel::Kernel;
use crate::memory::GlobalMemory;
use crate::random::Random;

pub type Dim3 = [u32; 3];

/// How many turns in a row may pass without a global write before polling counts as a deadlock.
const FRUITLESS_TURNS: usize = 256;

pub fn unflatten(index: usize, sizes: Dim3) -> Dim3 {
    let [x, y, _] = sizes.map(|size| size as usize);
    [index % x, index / x % y, index / (x * y)].map(|coordinate| coordinate as u32)
}

fn volume(sizes: Dim3) -> usize {
    sizes.iter().map(|&size| size as usize).product()
}

pub struct Launch<'a> {
    pub kernel: &'a Kernel,
    /// The address of the kernel's `module_data` in global memory.
    pub module_data: u64,
    pub grid: Dim3,
    pub cluster: Dim3,
    pub block: Dim3,
    pub dynamic_shared_bytes: usize,
    pub parameters: &'a [u8],
    /// Programmatic dependent launch.
    pub overlaps_prior_grid: bool,
}

impl Launch<'_> {
    pub fn threads_per_block(&self) -> usize {
        volume(self.block)
    }

    pub fn warps_per_block(&self) -> usize {
        self.threads_per_block().div_ceil(32)
    }

    pub fn blocks_per_cluster(&self) -> usize {
        volume(self.cluster)
    }

    pub fn clusters(&self) -> Dim3 {
        from_fn(|axis| self.grid[axis] / self.cluster[axis])
    }

    pub fn block_index(&self, cluster: Dim3, rank: usize) -> Dim3 {
        let within = unflatten(rank, self.cluster);
        from_fn(|axis| cluster[axis] * self.cluster[axis] + within[axis])
    }

    pub fn is_module_data(&self, address: u64) -> bool {
        address.wrapping_sub(self.module_data) < self.kernel.module_data.len() as u64
    }

    /// Enforces what the driver documents.
    pub fn validate(&self) -> Result<()> {
        let Self { kernel, grid, cluster, block, .. } = *self;
        let within = |sizes: Dim3, limits: Dim3| {
            (0..3).all(|axis| (1..=limits[axis]).contains(&sizes[axis]))
        };
        ensure!(within(grid, [i32::MAX as u32, 65535, 65535]), InvalidCall, "a grid of {grid:?}");
        ensure!(
            within(block, [1024, 1024, 64]) && volume(block) <= kernel.max_threads,
            InvalidCall,
            "a block of {block:?} for a kernel of at most {} threads",
            kernel.max_threads
        );
        ensure!(
            within(cluster, [8; 3]) && volume(cluster) <= 8,
            InvalidCall,
            "a cluster of {cluster:?} is not of 1 to 8 blocks"
        );
        let divides = (0..3).all(|axis| grid[axis] % cluster[axis] == 0);
        ensure!(
            divides,
            InvalidCall,
            "a cluster of {cluster:?} does not divide a grid of {grid:?}"
        );
        for (required, given) in
            [(kernel.required_block, block), (kernel.required_cluster, cluster)]
        {
            if let Some(required) = required.filter(|&required| required != given) {
                bail!(
                    InvalidCall,
                    "a launch with {given:?} where the kernel requires {required:?}"
                );
            }
        }
        ensure!(
            self.parameters.len() == kernel.parameter_bytes,
            InvalidCall,
            "{} bytes of parameters for a kernel that takes {}",
            self.parameters.len(),
            kernel.parameter_bytes
        );
        Ok(())
    }

    /// Runs the grid with one block to each of `sm_count` SMs, the fewest that a device promises.
    ///
    /// Clusters start wave by wave, shuffled within a wave. Each runs to its end unless it polls.
    pub fn run(
        &self,
        sm_count: usize,
        global: &mut GlobalMemory,
        random: &mut Random,
    ) -> Result<()> {
        let capacity = (sm_count / self.blocks_per_cluster()).max(1);
        let mut order: Vec<usize> = (0..volume(self.clusters())).collect();
        order.chunks_mut(capacity).for_each(|wave| random.shuffle(wave));
        let mut unstarted = order.into_iter();
        let mut paused = VecDeque::new();
        let mut fruitless_turns = 0;
        loop {
            let fresh = if paused.len() < capacity { unstarted.next() } else { None };
            let fresh = fresh.map(|index| Scheduler::new(self, unflatten(index, self.clusters())));
            let Some(mut cluster) = fresh.or_else(|| paused.pop_front()) else {
                return Ok(());
            };
            let writes = global.writes();
            let finished = cluster.run(self, global, random)?;
            fruitless_turns =
                if finished || global.writes() > writes { 0 } else { fruitless_turns + 1 };
            if fruitless_turns > FRUITLESS_TURNS * capacity {
                return Err(cluster.deadlock(self));
            }
            if !finished {
                paused.push_back(cluster);
            }
        }
    }
}
