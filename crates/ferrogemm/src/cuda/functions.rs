//! The kernels that are loaded on one device, found by their descriptions.

use std::any::{Any, TypeId};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};

use rustc_hash::FxHashMap;

use super::driver::Function;
use crate::Result;
use crate::jit::KernelSpec;

#[derive(Default)]
struct Slot {
    function: OnceLock<Function>,
    /// Held while building, so that other threads wait for this kernel and no other.
    building: Mutex<()>,
}

type Slots<K> = FxHashMap<K, Arc<Slot>>;

#[derive(Default)]
pub(super) struct Functions {
    /// One [`Slots`] for each type of description.
    tables: RwLock<FxHashMap<TypeId, Box<dyn Any + Send + Sync>>>,
    count: AtomicUsize,
}

impl Functions {
    pub fn count(&self) -> usize {
        self.count.load(Ordering::Relaxed)
    }

    /// Runs `build` unless it has already succeeded for this kernel.
    pub fn get_or_build<K: KernelSpec>(
        &self,
        kernel: &K,
        build: impl FnOnce() -> Result<Function>,
    ) -> Result<Function> {
        if let Some(function) = self.get(kernel) {
            return Ok(function);
        }
        let slot = self.slot(kernel);
        let _building = slot.building.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&function) = slot.function.get() {
            return Ok(function);
        }
        let function = build()?;
        self.count.fetch_add(1, Ordering::Relaxed);
        Ok(*slot.function.get_or_init(|| function))
    }

    fn get<K: KernelSpec>(&self, kernel: &K) -> Option<Function> {
        let tables = self.tables.read().unwrap_or_else(PoisonError::into_inner);
        let slots = tables.get(&TypeId::of::<K>())?.downcast_ref::<Slots<K>>()?;
        slots.get(kernel)?.function.get().copied()
    }

    #[cold]
    fn slot<K: KernelSpec>(&self, kernel: &K) -> Arc<Slot> {
        let mut tables = self.tables.write().unwrap_or_else(PoisonError::into_inner);
        let table = tables.entry(TypeId::of::<K>()).or_insert_with(|| Box::<Slots<K>>::default());
        let slots = table.downcast_mut::<Slots<K>>().expect("tables are keyed by their type");
        slots.entry(kernel.clone()).or_default().clone()
    }
}
