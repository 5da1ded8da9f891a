//! Describing an arena, and checking the description.

use std::fmt;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::buffer::Buffer;
use super::exposed::ExposedBuffer;
use super::handle::Arena;
use super::open::OpenStore;
use super::plan::{Fixed, Plan};
use crate::attach::{self, Attachment, Audience};
use crate::device::{Access, Device};
use crate::error::{Error, ErrorKind};
use crate::global::Global;
use crate::os::Essential;
use crate::settings::Pages;
use crate::size::Size;
use crate::space::GRAIN;

/// Describes an [`Arena`]. Start from [`Arena::builder`].
///
/// ```
/// let receives = rdma_heap::Arena::builder().name("receives").reserve(4 << 20).limit(64 << 20).build()?;
/// let stats = receives.stats();
/// assert_eq!((stats.held.current, stats.limit), (4 << 20, Some(64 << 20)));
/// # Ok::<(), rdma_heap::Error>(())
/// ```
#[must_use]
pub struct ArenaBuilder<B = Buffer> {
    plan: Plan,
    buffers: PhantomData<fn() -> B>,
}

impl Arena {
    /// Starts describing an arena.
    pub fn builder() -> ArenaBuilder {
        ArenaBuilder::new()
    }
}

impl ArenaBuilder {
    fn new() -> Self {
        let _essential = Essential::begin();
        let plan = Plan {
            name: "".into(),
            reserve: 0,
            limit: usize::MAX,
            pages: None,
            numa_node: None,
            fixed: None,
            audience: Audience::Everyone,
            is_shared: false,
            is_apart: false,
        };
        Self { plan, buffers: PhantomData }
    }
}

impl<B> ArenaBuilder<B> {
    /// Names it in errors and statistics. The default is `arena-1`, `arena-2` and so on.
    pub fn name(mut self, name: impl AsRef<str>) -> Self {
        let _essential = Essential::begin();
        self.plan.name = name.as_ref().into();
        self
    }

    /// Takes and registers this much at once, and keeps it for the arena's life. The default is none.
    pub fn reserve(mut self, bytes: usize) -> Self {
        self.plan.reserve = bytes;
        self
    }

    /// The most memory that its buffers may take. The default is no limit.
    ///
    /// Buffers of up to 32 KiB are counted by the slab, 64 or 256 KiB for each size in use, and
    /// larger ones rounded up by at most an eighth. So leave an arena of mixed sizes a few MiB.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.plan.limit = bytes;
        self
    }

    /// Gives it memory of its own, on this NUMA node while that has memory.
    pub fn numa_node(mut self, node: u32) -> Self {
        self.plan.numa_node = Some(node);
        self
    }

    /// Gives it memory of its own, on these pages.
    pub fn pages(mut self, pages: Pages) -> Self {
        self.plan.pages = Some(pages);
        self
    }

    /// Makes it one region of `size` bytes at `offset` from the heap's [`base`](crate::base), for a
    /// global address space. It has one key for each device for life, and the same sequence of calls
    /// gives the same offsets in every process.
    ///
    /// `size` is a power of two, 2 MiB or more, and `offset` a multiple of it. The heap keeps its
    /// lower half, 512 GiB at least unless `ulimit -v` is set, free for these.
    ///
    /// ```
    /// let (offset, size) = (64 << 20, 2 << 20);
    /// let symmetric = rdma_heap::Arena::builder().fixed(offset, size).build()?;
    /// let whole = symmetric.alloc(size)?;
    /// assert_eq!(rdma_heap::offset_of(whole.as_ptr()), Some(offset));
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    pub fn fixed(mut self, offset: usize, size: usize) -> Self {
        self.plan.fixed = Some(Fixed { offset, size });
        self
    }

    /// Gives the peers of `attachment` these rights to the arena, whose buffers are then
    /// [`ExposedBuffer`]s. Call it once for each attachment: the arena is registered on no other.
    /// At least one call must give a remote right.
    ///
    /// The arena gets memory of its own, so that its rkeys reach nothing else. But **an rkey reaches the
    /// arena's other buffers, and outlives the one that it was given out for**, until [`revoke`](Arena::revoke).
    ///
    /// An rkey also works from every connection in its protection domain, and is easy to guess. So peers that
    /// do not trust each other need a domain each, as well as an arena. See [`attach_lazily`](crate::attach_lazily).
    pub fn expose<D: Device>(
        self,
        attachment: &Attachment<D>,
        access: Access,
    ) -> ArenaBuilder<ExposedBuffer> {
        self.exposed_on(Some((attachment.serial(), access)))
    }

    /// Puts the arena in a file that other processes can map, so that they use its buffers with no copy. It
    /// needs a [`limit`](Self::limit), or to be [`fixed`](Self::fixed).
    ///
    /// They may write at any moment, so its buffers are [`ExposedBuffer`]s. It is registered on every attachment
    /// like a local arena, unless [`expose`](Self::expose) names some. Only this process allocates: in a forked
    /// child that fails with [`Forked`](ErrorKind::Forked), and a free there leaves the parent's buffer alone.
    ///
    /// ```
    /// use rdma_heap::{Arena, ArenaView};
    ///
    /// let values = Arena::builder().limit(256 << 20).shared().build()?;
    /// let value = values.alloc_copy(b"hello")?;
    /// let (file, offset) = (values.read_only_fd()?, value.file_offset()?);
    ///
    /// // In the process that is sent those two:
    /// let mut seen = [0; 5];
    /// ArenaView::map(&file)?.copy_out(offset, &mut seen)?;
    /// assert_eq!(&seen, b"hello");
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    pub fn shared(self) -> ArenaBuilder<ExposedBuffer> {
        ArenaBuilder { plan: Plan { is_shared: true, ..self.plan }, buffers: PhantomData }
    }

    /// Makes the arena exposed, and names an attachment by its serial number, in place of any earlier naming of it.
    /// With none named, the arena is registered only when another library asks.
    pub(crate) fn exposed_on(mut self, name: Option<(u64, Access)>) -> ArenaBuilder<ExposedBuffer> {
        let _essential = Essential::begin();
        let earlier = if let Audience::Named(names) = &self.plan.audience { &names[..] } else { &[] };
        let others = earlier.iter().copied().filter(|earlier| name.is_none_or(|name| name.0 != earlier.0));
        self.plan.audience = Audience::Named(others.chain(name).collect());
        ArenaBuilder { plan: self.plan, buffers: PhantomData }
    }

    pub(crate) fn build_in(self, global: &'static Global) -> Result<Arena<B>, Error> {
        static UNNAMED: AtomicUsize = AtomicUsize::new(1);
        let _essential = Essential::begin();
        let mut plan = Plan { is_apart: attach::wants_arenas_apart(), ..self.plan };
        if plan.name.is_empty() {
            plan.name = format!("arena-{}", UNNAMED.fetch_add(1, Relaxed)).into();
        }
        if let Err(problem) = check(&plan, plan.pages.unwrap_or(global.settings.pages)) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format_args!("arena {:?} cannot be built: {problem}", plan.name),
            ));
        }
        if let Some(fixed) = plan.fixed {
            (plan.reserve, plan.limit) = (fixed.size, plan.limit.min(fixed.size));
        }
        let store = OpenStore::new(global, plan)?;
        store.take_reserve()?;
        Ok(Arena { store, buffers: PhantomData })
    }
}

/// Says what is wrong with a description, if anything is.
fn check(plan: &Plan, pages: Pages) -> Result<(), String> {
    let (reserve, limit, page) =
        (Size(plan.reserve), Size(plan.limit), pages.hugetlb_size().unwrap_or(GRAIN));
    let exposes_nothing = matches!(&plan.audience, Audience::Named(names)
        if !names.is_empty() && !names.iter().any(|(_, access)| access.is_remote()));
    match plan.fixed {
        _ if exposes_nothing => Err(
            "it is exposed with no remote right. Give one, such as `Access::REMOTE_WRITE`, or make it local."
                .into(),
        ),
        None if plan.is_shared && plan.limit == usize::MAX => {
            Err("it is shared and has no limit, which the size of its file comes from. Give it one.".into())
        }
        _ if plan.limit < crate::pool::UNIT => Err(format!("its limit, {limit}, is below the least, 4 KiB.")),
        _ if plan.reserve > plan.limit => {
            Err(format!("its reserve, {reserve}, is above its limit, {limit}."))
        }
        Some(Fixed { size, .. }) if !size.is_power_of_two() || size < page => Err(format!(
            "its fixed size, {}, must be a power of two and at least {}.",
            Size(size),
            Size(page)
        )),
        Some(Fixed { offset, size }) if !offset.is_multiple_of(size) => {
            Err(format!("its offset, {offset:#x}, must be a multiple of its size, {size:#x}."))
        }
        Some(Fixed { size, .. }) if plan.reserve > size => {
            Err(format!("its reserve, {reserve}, is above its fixed size, {}.", Size(size)))
        }
        _ => Ok(()),
    }
}

impl<B> Clone for ArenaBuilder<B> {
    fn clone(&self) -> Self {
        Self { plan: self.plan.clone(), buffers: PhantomData }
    }
}

impl<B> fmt::Debug for ArenaBuilder<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ArenaBuilder").field("name", &self.plan.name).finish_non_exhaustive()
    }
}
