//! The driver function table: all that the library asks of one device.

use super::tensor_map::{TensorMap, TensorMapSpec};
use crate::jit::Artifact;
use crate::{Result, Settings};

/// A `CUstream`. Zero is the default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RawStream(pub usize);

/// A loaded kernel. It stays valid as long as its driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Function(pub usize);

/// The geometry of one launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    /// Blocks along x, y and z.
    pub grid: [u32; 3],
    /// Threads in a block, all along x.
    pub threads: u32,
    /// Blocks in a cluster, all along x. One means no cluster.
    pub cluster: u32,
    /// Dynamic shared memory of a block.
    pub shared_bytes: u32,
    /// Whether the kernel may start before its predecessor ends. It must then execute
    /// `griddepcontrol.wait` before touching global memory.
    pub dependent: bool,
}

impl Launch {
    /// A row of blocks, without clusters or dynamic shared memory.
    pub(crate) fn new(blocks: u32, threads: u32, settings: Settings) -> Self {
        let dependent = settings.dependent_launch;
        Self { grid: [blocks, 1, 1], threads, cluster: 1, shared_bytes: 0, dependent }
    }
}

/// One device's primary context, real or simulated. Any thread may call any method, and finds
/// its own current context unchanged afterwards.
///
/// Every method that takes a [`RawStream`] is unsafe: it must be a live stream of this driver.
pub trait Driver: Send + Sync {
    /// Allocates at least one byte, aligned to 256.
    fn allocate(&self, bytes: usize) -> Result<u64>;

    /// Waits for the device, then frees.
    ///
    /// # Safety
    /// `address` must come from [`Driver::allocate`] and not be used again.
    unsafe fn free(&self, address: u64) -> Result<()>;

    /// Whether [`Driver::allocate_async`] works.
    fn has_memory_pools(&self) -> bool {
        true
    }

    /// Allocates in stream order, which a graph can capture.
    ///
    /// # Safety
    /// `stream` must be live.
    unsafe fn allocate_async(&self, bytes: usize, stream: RawStream) -> Result<u64>;

    /// # Safety
    /// `address` must come from [`Driver::allocate_async`], and no later work may use it.
    unsafe fn free_async(&self, address: u64, stream: RawStream) -> Result<()>;

    /// Copies after the stream's earlier work, and waits for the copy.
    ///
    /// # Safety
    /// `address` must have room for `bytes`.
    unsafe fn copy_to_device(&self, address: u64, bytes: &[u8], stream: RawStream) -> Result<()>;

    /// Copies after the stream's earlier work, and waits for the copy.
    ///
    /// # Safety
    /// `address` must hold `bytes.len()` bytes.
    unsafe fn copy_to_host(&self, bytes: &mut [u8], address: u64, stream: RawStream) -> Result<()>;

    /// Writes zeros after the stream's earlier work, and waits for that.
    ///
    /// # Safety
    /// `address` must have room for `bytes` bytes.
    unsafe fn fill_with_zeros(&self, address: u64, bytes: usize, stream: RawStream) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.copy_to_device(address, &vec![0; bytes], stream) }
    }

    /// Makes a stream that does not synchronise with the default one.
    fn create_stream(&self) -> Result<RawStream>;

    /// # Safety
    /// `stream` must come from [`Driver::create_stream`] and not be used again.
    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()>;

    /// Waits for the stream's work.
    ///
    /// # Safety
    /// `stream` must be live.
    unsafe fn synchronize(&self, stream: RawStream) -> Result<()>;

    /// Loads the artifact's one kernel and allows it `shared_bytes` of dynamic shared memory.
    fn load(&self, artifact: &Artifact, shared_bytes: u32) -> Result<Function>;

    /// The multiprocessors of the stream's green context, if it has one.
    ///
    /// # Safety
    /// `stream` must be live.
    unsafe fn partition(&self, _stream: RawStream) -> Result<Option<u32>> {
        Ok(None)
    }

    /// The most blocks of this launch that a cluster may have on the stream. A share of a GPU may
    /// allow fewer than the whole.
    ///
    /// # Safety
    /// `stream` must be live.
    unsafe fn largest_cluster(&self, _: Function, launch: &Launch, _: RawStream) -> Result<u32> {
        Ok(launch.cluster)
    }

    /// `cuTensorMapEncodeTiled`.
    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap>;

    /// Enqueues a kernel whose only parameter has the bytes `parameters`.
    ///
    /// # Safety
    /// The kernel must touch only memory that stays allocated until it ends.
    unsafe fn launch(
        &self,
        function: Function,
        launch: &Launch,
        stream: RawStream,
        parameters: &[u8],
    ) -> Result<()>;
}
