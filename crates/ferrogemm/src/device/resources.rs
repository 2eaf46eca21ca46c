//! The share of a GPU that a call may use.

use super::{DeviceSpec, KernelPath};
use crate::{Error, Result, Settings};

/// Shared memory that the system keeps for each resident block.
const RESERVED_BYTES: u32 = 1024;
/// What every whole GPU with clusters allows.
const LARGEST_CLUSTER: u32 = 8;

/// All that a planner knows of the device and the settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Resources {
    pub path: KernelPath,
    pub sms: u32,
    /// Whether the stream has further multiprocessors, which must stay free.
    pub is_limited: bool,
    /// The most blocks in a cluster.
    pub largest_cluster: u32,
    pub shared_bytes: u32,
    pub l2_bytes: u32,
    pub memory_gb_per_s: u32,
    /// Every other choice of the planner leaves the order of the sums alone.
    pub may_split_k: bool,
    pub may_skip_promotion: bool,
    /// False where asking for scratch memory would fail, as on some virtual GPUs.
    pub has_scratch: bool,
}

impl Resources {
    pub fn new(device: &DeviceSpec, settings: &Settings) -> Result<Self> {
        Self::within(None, device, settings)
    }

    /// For a stream that may have only a `partition` of so many multiprocessors.
    pub fn within(
        partition: Option<u32>,
        device: &DeviceSpec,
        settings: &Settings,
    ) -> Result<Self> {
        device.check_is_supported()?;
        if settings.sm_limit == Some(0) {
            return Err(Error::invalid("sm_limit", "at least 1", 0));
        }
        let available = device.sm_count.min(partition.unwrap_or(u32::MAX));
        Ok(Self {
            path: KernelPath::of(device, settings),
            sms: available.min(settings.sm_limit.unwrap_or(u32::MAX)),
            is_limited: settings.sm_limit.is_some_and(|limit| limit < available),
            largest_cluster: LARGEST_CLUSTER,
            shared_bytes: device.shared_bytes_per_block,
            l2_bytes: device.l2_bytes,
            memory_gb_per_s: device.memory_gb_per_s,
            may_split_k: !settings.batch_invariant,
            may_skip_promotion: settings.fast_accumulation,
            has_scratch: true,
        })
    }

    /// How many blocks to launch for each multiprocessor, of which `fitting` would fit one. The
    /// hardware spreads blocks over all that it has, so under a limit each must count as a whole.
    pub fn blocks_per_sm(&self, fitting: u32) -> u32 {
        if self.is_limited { 1 } else { fitting }
    }

    /// The shared memory of each of `blocks` blocks on one multiprocessor.
    pub fn shared_bytes_for_each(&self, blocks: u32) -> u32 {
        (self.shared_bytes + RESERVED_BYTES) / blocks - RESERVED_BYTES
    }
}
