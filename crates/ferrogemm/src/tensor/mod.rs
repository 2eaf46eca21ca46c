//! Borrowed, strided views of host or device memory.

pub(crate) mod check;
mod layout;
mod matrices;
pub(crate) mod origin;
mod overlap;

use std::fmt;
use std::marker::PhantomData;

pub(crate) use layout::Layout;
pub(crate) use matrices::Matrices;
use origin::{Origin, Owner};

use crate::{DType, Element, Error, Result};

/// Where a tensor's memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// Host memory.
    Cpu,
    /// The memory of the CUDA device with this ordinal.
    Cuda(u32),
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => formatter.write_str("cpu"),
            Self::Cuda(ordinal) => write!(formatter, "cuda:{ordinal}"),
        }
    }
}

/// A read-only view with up to five axes. Strides count elements.
///
/// ```
/// use ferrogemm::Tensor;
///
/// let values = [0.0_f32; 12];
/// let matrix = Tensor::from_slice(&values, &[3, 4])?;
/// assert_eq!(matrix.t().strides(), [1, 4]);
/// let last_two_columns = matrix.as_strided(2, &[3, 2], &[4, 1])?;
/// assert!(last_two_columns.as_strided(0, &[3, 4], &[4, 1]).is_err());
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a> {
    address: u64,
    dtype: DType,
    device: Device,
    layout: Layout,
    /// Bytes from `address` that `as_strided` may reach: more than the view's own span only
    /// where the whole range is known to be borrowed.
    capacity: usize,
    /// The caller's name for the argument, where that is not the operation's own.
    name: Option<&'static str>,
    origin: Origin<'a>,
}

impl<'a> Tensor<'a> {
    /// Views host memory as a row-major tensor. `data` must hold exactly `shape`'s elements.
    pub fn from_slice<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        // SAFETY: the slice is borrowed for 'a.
        unsafe { Self::whole(data.as_ptr() as u64, data.len(), T::DTYPE, Device::Cpu, shape) }
    }

    /// Views memory that something else owns. On the host it may lie at any address.
    ///
    /// # Safety
    /// Every element that `shape` and `strides` reach from `address` must be initialised memory
    /// on `device`. It must stay allocated, and unwritten by others, for `'a` and until the work
    /// enqueued on it has finished.
    #[inline(always)]
    pub unsafe fn from_raw_parts(
        address: u64,
        dtype: DType,
        device: Device,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let layout = Layout::new(shape, strides)?;
        let bytes = layout.span().and_then(|span| span.checked_mul(dtype.size()));
        let fits =
            |&bytes: &usize| address.checked_add(bytes as u64).is_some_and(|end| end >> 63 == 0);
        if bytes.filter(fits).is_none() {
            let found = format!("shape {shape:?} with strides {strides:?}");
            return Err(Error::invalid("strides", "a view that fits the address space", found));
        }
        let is_readable = device == Device::Cpu || address.is_multiple_of(dtype.size() as u64);
        if !layout.is_empty() && (address == 0 || !is_readable) {
            let expected = format!("a non-null address, which on a GPU is aligned for {dtype}");
            return Err(Error::invalid("address", expected, format!("{address:#x}")));
        }
        let origin = Origin::of_raw_parts();
        Ok(Self { address, dtype, device, layout, capacity: 0, name: None, origin })
    }

    /// A row-major view of all `len` elements at `address`.
    ///
    /// # Safety
    /// As for [`Tensor::from_raw_parts`], for `len` consecutive elements.
    pub(crate) unsafe fn whole(
        address: u64,
        len: usize,
        dtype: DType,
        device: Device,
        shape: &[usize],
    ) -> Result<Self> {
        let layout = Layout::row_major(shape)?;
        if layout.span() != Some(len) {
            let expected = format!("a shape with {len} elements");
            return Err(Error::invalid("shape", expected, format!("{shape:?}")));
        }
        let capacity = len * dtype.size();
        Ok(Self { address, dtype, device, layout, capacity, name: None, origin: Origin::Foreign })
    }

    /// The same view, of memory that `owner` holds.
    pub(crate) fn owned_by(self, owner: &'a dyn Owner) -> Self {
        Self { origin: Origin::Owned { owner, writes: false }, ..self }
    }

    /// Another view of the same slice or buffer, starting `offset` elements after this one.
    /// Views made from raw parts cannot be strided anew, since their gaps may not be theirs.
    pub fn as_strided(self, offset: usize, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let layout = Layout::new(shape, strides)?;
        let available = self.capacity / self.dtype.size();
        if layout.span().and_then(|span| span.checked_add(offset)).is_none_or(|end| end > available)
        {
            let found = format!("shape {shape:?} with strides {strides:?} at offset {offset}");
            return Err(Error::invalid(
                "strides",
                format!("a view within {available} elements"),
                found,
            ));
        }
        let skipped = offset * self.dtype.size();
        let (address, capacity) = (self.address + skipped as u64, self.capacity - skipped);
        Ok(Self { address, layout, capacity, ..self })
    }

    /// The view with its last two axes exchanged.
    #[must_use]
    pub fn t(self) -> Self {
        Self { layout: self.layout.transposed(), ..self }
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The step of each axis, in elements.
    pub fn strides(&self) -> &[usize] {
        self.layout.strides()
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the memory lives.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Makes errors call this view `name`, for interfaces whose arguments have other names.
    #[doc(hidden)]
    #[must_use]
    pub fn named(self, name: &'static str) -> Self {
        Self { name: Some(name), ..self }
    }

    /// The view with all axes but the last as one, unless that would take a copy.
    #[doc(hidden)]
    pub fn as_matrix(self) -> Option<Self> {
        Some(Self { layout: self.layout.as_matrix()?, ..self })
    }

    /// The left and the right half of a matrix with an even number of columns.
    #[doc(hidden)]
    pub fn halves(self) -> Option<[Self; 2]> {
        let (&[rows, cols], &[_, step]) = (self.shape(), self.strides()) else { return None };
        let layout = Layout::new(&[rows, cols / 2], self.strides()).ok()?;
        let skipped = if rows == 0 { 0 } else { cols / 2 * step * self.dtype.size() };
        let half = |address| Self { address, layout, capacity: 0, ..self };
        cols.is_multiple_of(2).then(|| [self.address, self.address + skipped as u64].map(half))
    }

    pub(crate) fn name_or(&self, usual: &'static str) -> &'static str {
        self.name.unwrap_or(usual)
    }

    /// Reads raw bytes as a type of one byte. Other views stay as they are.
    pub(crate) fn bytes_as(self, dtype: DType) -> Self {
        if self.dtype == DType::U8 && dtype.size() == 1 { Self { dtype, ..self } } else { self }
    }

    /// A view of the same type at another place.
    ///
    /// # Safety
    /// As for [`Tensor::from_raw_parts`], unless it goes only to a device that records.
    pub(crate) unsafe fn moved<'b>(
        self,
        address: u64,
        device: Device,
        layout: Layout,
    ) -> Tensor<'b> {
        let Self { dtype, name, .. } = self;
        Tensor { address, dtype, device, layout, capacity: 0, name, origin: Origin::of_raw_parts() }
    }

    /// Asking counts as a use of the memory: see [`origin`].
    #[inline]
    pub(crate) fn address(&self) -> u64 {
        self.origin.note();
        self.address
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }
}

/// A view that an operation may write.
#[derive(Debug)]
pub struct TensorMut<'a> {
    view: Tensor<'a>,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> TensorMut<'a> {
    /// Views host memory as a row-major tensor. `data` must hold exactly `shape`'s elements.
    pub fn from_slice<T: Element>(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        let address = data.as_mut_ptr() as u64;
        // SAFETY: the slice is borrowed exclusively for 'a.
        unsafe {
            Tensor::whole(address, data.len(), T::DTYPE, Device::Cpu, shape)
                .map(|view| Self::assume_writable(view))
        }
    }

    /// Views writable memory that something else owns.
    ///
    /// # Safety
    /// As for [`Tensor::from_raw_parts`]; the elements must also be writable and unread by others.
    pub unsafe fn from_raw_parts(
        address: u64,
        dtype: DType,
        device: Device,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        // SAFETY: the caller's promise covers both calls.
        unsafe {
            Tensor::from_raw_parts(address, dtype, device, shape, strides)
                .map(|view| Self::assume_writable(view))
        }
    }

    /// # Safety
    /// The view's memory must be writable and borrowed exclusively for `'a`.
    #[doc(hidden)]
    pub unsafe fn assume_writable(view: Tensor<'a>) -> Self {
        Self { view: Tensor { origin: view.origin.writable(), ..view }, borrow: PhantomData }
    }

    /// See [`Tensor::as_strided`].
    pub fn as_strided(self, offset: usize, shape: &[usize], strides: &[usize]) -> Result<Self> {
        Ok(Self { view: self.view.as_strided(offset, shape, strides)?, ..self })
    }

    /// The view with its last two axes exchanged.
    #[must_use]
    pub fn t(self) -> Self {
        Self { view: self.view.t(), ..self }
    }

    /// See [`Tensor::as_matrix`].
    #[doc(hidden)]
    pub fn into_matrix(self) -> Option<Self> {
        Some(Self { view: self.view.as_matrix()?, ..self })
    }

    /// A shorter borrow, so that the view can be written more than once.
    pub fn reborrow(&mut self) -> TensorMut<'_> {
        TensorMut { view: self.view, borrow: PhantomData }
    }

    /// A read-only view of the same elements.
    pub fn as_tensor(&self) -> Tensor<'_> {
        self.view
    }
}
