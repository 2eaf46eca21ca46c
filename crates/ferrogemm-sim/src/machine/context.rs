//! What an instruction sees as it executes, and how its addresses resolve.

use super::cluster::{Block, Cluster, Event};
use super::grid::Launch;
use super::registers::{Destination, Lanes, Source, lanes};
use super::wait::Wait;
use super::warp::{Flow, Warp};
use crate::fault::{Result, bail, ensure, fault};
use crate::memory::{GlobalMemory, SharedAddress, check_alignment};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Generic,
    Global,
    /// The executing block's shared memory.
    Shared,
    /// The shared memory of any block in the cluster.
    ClusterShared,
    Local,
    Param,
}

impl Space {
    /// Where the space begins among generic addresses. Each window is 2^32 bytes.
    pub fn window(self) -> u64 {
        match self {
            Self::Generic | Self::Global => 0,
            Self::Shared | Self::ClusterShared => 0xf001 << 48,
            Self::Local => 0xf002 << 48,
            Self::Param => 0xf003 << 48,
        }
    }

    fn of_generic(address: u64) -> Self {
        let windows = [Self::ClusterShared, Self::Local, Self::Param];
        windows
            .into_iter()
            .find(|space| space.window() >> 32 == address >> 32)
            .unwrap_or(Self::Global)
    }
}

/// `[base + offset]` in a state space.
#[derive(Clone, Copy)]
pub struct Address {
    pub space: Space,
    pub base: Source,
    pub offset: i64,
}

pub struct Context<'a> {
    pub warp: &'a mut Warp,
    pub cluster: &'a mut Cluster,
    pub global: &'a mut GlobalMemory,
    pub launch: &'a Launch<'a>,
    pub pc: usize,
    /// The lanes at this instruction.
    pub present: u32,
    /// Those of them whose guard holds.
    pub active: u32,
}

impl Context<'_> {
    pub fn read(&self, source: Source) -> Lanes {
        self.warp.registers.read(source)
    }

    /// An operand on which the active lanes must agree.
    pub fn read_uniform(&self, source: Source) -> Result<u64> {
        let values = self.read(source);
        let first = values[self.active.trailing_zeros() as usize];
        let agree = self.lanes().all(|lane| values[lane] == first);
        ensure!(
            agree,
            Undefined,
            "the lanes of a warp disagree on an operand that must be uniform"
        );
        Ok(first)
    }

    pub fn write(&mut self, destination: Destination, values: &Lanes) {
        self.warp.registers.write(destination, self.active, values);
    }

    pub fn lanes(&self) -> impl Iterator<Item = usize> + use<> {
        lanes(self.active)
    }

    pub fn block(&mut self) -> &mut Block {
        &mut self.cluster.blocks[self.warp.rank]
    }

    /// A lane's flat index in its block.
    pub fn thread(&self, lane: usize) -> usize {
        32 * self.warp.index + lane
    }

    /// The sleep that lasts until every live lane of `members` is at this instruction, if any is not.
    pub fn gather(&self, members: u32) -> Option<Flow> {
        let missing = members & self.warp.live & !self.present;
        (missing != 0).then_some(Flow::Sleep(Wait::Lanes(missing)))
    }

    /// Leaves `complete` for the scheduler to run at some later moment.
    pub fn defer(
        &mut self,
        complete: impl FnOnce(&mut Cluster, &mut GlobalMemory) -> Result<()> + 'static,
    ) {
        let origin = self.site();
        self.cluster.events.push(Event { complete: Box::new(complete), origin });
    }

    pub fn addresses(&self, address: Address) -> Lanes {
        self.read(address.base).map(|base| base.wrapping_add_signed(address.offset))
    }

    #[inline]
    pub fn shared_address(&self, space: Space, address: u64) -> Result<SharedAddress> {
        if space == Space::Generic && Space::of_generic(address) != Space::ClusterShared {
            bail!(OutOfBounds, "the generic address {address:#x} is not in shared memory");
        }
        let address = SharedAddress(address as u32);
        if space == Space::Shared && address.rank() != self.warp.rank {
            bail!(OutOfBounds, "{:#x} is not in the executing block's shared memory", address.0);
        }
        Ok(address)
    }

    pub fn check_prior_grid(&self) -> Result<()> {
        let waited = !self.cluster.prior_grid_running;
        ensure!(
            waited,
            Race,
            "global memory is accessed before griddepcontrol.wait in a dependent launch"
        );
        Ok(())
    }

    /// The bytes that a lane reads. Their address must be a multiple of `alignment`.
    #[inline]
    pub fn load(
        &self,
        space: Space,
        address: u64,
        length: usize,
        alignment: usize,
        lane: usize,
    ) -> Result<&[u8]> {
        check_alignment("a load", address, alignment)?;
        match resolve(space, address) {
            space @ (Space::Shared | Space::ClusterShared) => {
                let address = self.shared_address(space, address)?;
                self.cluster.shared(address.rank())?.bytes(address.offset(), length)
            }
            Space::Local => {
                Ok(&self.warp.local[self.local_start(address, length, lane)?..][..length])
            }
            Space::Param => {
                let start = address as u32 as usize;
                let bytes = self.launch.parameters.get(start..start + length);
                bytes.ok_or_else(|| fault!(OutOfBounds, "a read at {start} is past the parameters"))
            }
            Space::Global | Space::Generic => {
                if !self.launch.is_module_data(address) {
                    self.check_prior_grid()?;
                }
                self.global.bytes(address, length)
            }
        }
    }

    /// The bytes that a lane writes. Their address must be a multiple of `length`.
    #[inline]
    pub fn store(
        &mut self,
        space: Space,
        address: u64,
        length: usize,
        lane: usize,
    ) -> Result<&mut [u8]> {
        check_alignment("a store", address, length)?;
        match resolve(space, address) {
            space @ (Space::Shared | Space::ClusterShared) => {
                let address = self.shared_address(space, address)?;
                self.cluster.shared_mut(address.rank())?.bytes_mut(address.offset(), length)
            }
            Space::Local => {
                let start = self.local_start(address, length, lane)?;
                Ok(&mut self.warp.local[start..][..length])
            }
            Space::Param => bail!(Undefined, "a store to a kernel parameter"),
            Space::Global | Space::Generic => {
                self.check_prior_grid()?;
                self.global.bytes_mut(address, length)
            }
        }
    }

    fn local_start(&self, address: u64, length: usize, lane: usize) -> Result<usize> {
        let (offset, size) = (address as u32 as usize, self.launch.kernel.local_bytes);
        ensure!(offset + length <= size, OutOfBounds, "local access at {offset} of {size} bytes");
        Ok(lane * size + offset)
    }
}

#[inline]
pub(super) fn resolve(space: Space, address: u64) -> Space {
    if space == Space::Generic { Space::of_generic(address) } else { space }
}
