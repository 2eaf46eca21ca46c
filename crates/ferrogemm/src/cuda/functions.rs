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

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;
    use crate::Error;
    use crate::jit::tests::Probe;

    #[test]
    fn each_kernel_is_built_once_and_different_ones_at_the_same_time() {
        let (functions, builds) = (Functions::default(), AtomicUsize::new(0));
        // Neither build can finish until the other has begun.
        let both_building = Barrier::new(2);
        let request = |number: usize| {
            functions.get_or_build(&Probe::storing(number as u32), || {
                builds.fetch_add(1, Ordering::Relaxed);
                both_building.wait();
                Ok(Function(number))
            })
        };
        thread::scope(|scope| {
            for number in [0, 1].repeat(4) {
                scope.spawn(move || assert_eq!(request(number).unwrap(), Function(number)));
            }
        });
        assert_eq!((builds.into_inner(), functions.count()), (2, 2));
    }

    #[test]
    fn a_failure_is_not_remembered() {
        let (functions, kernel) = (Functions::default(), Probe::storing(0));
        assert!(functions.get_or_build(&kernel, || Err(Error::Unavailable("".into()))).is_err());
        assert_eq!(functions.get_or_build(&kernel, || Ok(Function(5))).unwrap(), Function(5));
    }
}
