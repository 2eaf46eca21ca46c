//! Values that a warp knows from its start: special registers, constants and addresses.

use super::grid::{Dim3, Launch, unflatten};
use crate::memory::SharedAddress;

#[derive(Clone, Copy)]
pub enum Preset {
    Constant(u64),
    /// The address of a shared variable, which holds the block's rank.
    Shared(usize),
    /// The address of a module's variable, by its offset in the module's data.
    ModuleData(usize),
    Scalar(fn(&Thread) -> u32),
    Axis(fn(&Thread) -> Dim3, usize),
}

pub struct Thread<'a> {
    pub launch: &'a Launch<'a>,
    pub cluster: Dim3,
    pub rank: usize,
    /// Its flat index in the block.
    pub index: u32,
}

impl Preset {
    pub fn special_register(name: &str) -> Option<Self> {
        if let Some((name, axis)) = name.split_once('.') {
            let value: fn(&Thread) -> Dim3 = match name {
                "%tid" => |t| unflatten(t.index as usize, t.launch.block),
                "%ntid" => |t| t.launch.block,
                "%ctaid" => |t| t.launch.block_index(t.cluster, t.rank),
                "%nctaid" => |t| t.launch.grid,
                "%clusterid" => |t| t.cluster,
                "%nclusterid" => |t| t.launch.clusters(),
                "%cluster_ctaid" => |t| unflatten(t.rank, t.launch.cluster),
                "%cluster_nctaid" => |t| t.launch.cluster,
                _ => return None,
            };
            return Some(Self::Axis(
                value,
                ["x", "y", "z"].iter().position(|&known| known == axis)?,
            ));
        }
        Some(Self::Scalar(match name {
            "WARP_SZ" => |_| 32,
            "%laneid" => |t| t.index % 32,
            "%lanemask_lt" => |t| (1 << (t.index % 32)) - 1,
            "%cluster_ctarank" => |t| t.rank as u32,
            "%cluster_nctarank" => |t| t.launch.cluster.iter().product(),
            "%dynamic_smem_size" => |t| t.launch.dynamic_shared_bytes as u32,
            _ => return None,
        }))
    }

    pub fn value(self, thread: &Thread) -> u64 {
        match self {
            Self::Constant(value) => value,
            Self::Shared(offset) => SharedAddress::new(thread.rank, offset).0.into(),
            Self::ModuleData(offset) => thread.launch.module_data + offset as u64,
            Self::Scalar(value) => value(thread).into(),
            Self::Axis(value, axis) => value(thread)[axis].into(),
        }
    }
}
