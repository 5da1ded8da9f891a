//! Describing an arena.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::buffer::Buffer;
use super::exposed::ExposedBuffer;
use super::handle::Arena;
use super::open::OpenStore;
use super::plan::Plan;
use crate::attach::{Attachment, Audience};
use crate::device::{Access, Device};
use crate::error::{Error, ErrorKind};
use crate::global::Global;
use crate::os::Essential;
use crate::settings::Pages;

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
    pub(crate) plan: Plan,
    progress: Option<Arc<dyn Fn(usize, usize) + Send + Sync>>,
    buffers: PhantomData<fn() -> B>,
}

impl Arena {
    /// Starts describing an arena.
    pub fn builder() -> ArenaBuilder {
        let _essential = Essential::begin();
        let plan = Plan {
            name: "".into(),
            reserve: 0,
            limit: usize::MAX,
            pages: None,
            nodes: Arc::default(),
            fixed: None,
            block_size: None,
            audience: Audience::Everyone,
            is_shared: false,
            is_hidden: false,
        };
        ArenaBuilder { plan, progress: None, buffers: PhantomData }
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
    ///
    /// A reserve that equals the limit, and is 2 MiB or more, makes the arena *stable*: see [`Arena::ranges`].
    pub fn reserve(mut self, bytes: usize) -> Self {
        self.plan.reserve = bytes;
        self
    }

    /// The most memory that its buffers may take. The default is no limit.
    ///
    /// Buffers of up to 32 KiB are counted by the slab, 64 or 256 KiB for each size in use, and
    /// larger ones rounded up to 4 KiB. So leave an arena of mixed sizes a few MiB.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.plan.limit = bytes;
        self
    }

    /// Gives it memory of its own, on this NUMA node while that has memory.
    pub fn numa_node(self, node: u32) -> Self {
        self.numa_nodes(&[node])
    }

    /// Spreads a stable arena's pages over these NUMA nodes in turn. With none, it goes on the nodes of the devices that
    /// it is exposed on, or else of all that are attached.
    pub fn numa_nodes(mut self, nodes: &[u32]) -> Self {
        let _essential = Essential::begin();
        self.plan.nodes = nodes.into();
        self
    }

    /// Cuts a stable arena into equal blocks, each on a boundary of 4 KiB. Every buffer takes one, and may be shorter.
    /// [`Arena::block_number`] has an example.
    pub fn block_size(mut self, bytes: usize) -> Self {
        self.plan.block_size = Some(bytes);
        self
    }

    /// Leaves a stable arena out of forked children, which would otherwise get a copy of every pinned page. A child
    /// that touches it gets `SIGSEGV`, and one that allocates gets [`Forked`](ErrorKind::Forked).
    pub fn hide_from_children(mut self) -> Self {
        self.plan.is_hidden = true;
        self
    }

    /// Has `build` call `report(done, total)` on its own thread as it touches a stable arena's pages. The figures are
    /// bytes, and are equal only in the last call, when the reserve is registered too. If it unwinds, so does
    /// `build`, at once and leaving nothing behind.
    pub fn on_progress(self, report: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(report)), ..self }
    }

    /// Gives it memory of its own, on these pages.
    pub fn pages(mut self, pages: Pages) -> Self {
        self.plan.pages = Some(pages);
        self
    }

    /// Makes it a [stable](Arena::ranges) arena of `size` bytes at `offset` from the heap's [`base`](crate::base), for
    /// a global address space. The same sequence of calls gives the same offsets in every process.
    ///
    /// Both are multiples of 2 MiB. The heap keeps its lower half, 512 GiB at least unless `ulimit -v` is set, free
    /// for these.
    ///
    /// ```
    /// let (offset, size) = (64 << 20, 2 << 20);
    /// let symmetric = rdma_heap::Arena::builder().fixed(offset, size).build()?;
    /// let whole = symmetric.alloc(size)?;
    /// assert_eq!(rdma_heap::offset_of(whole.as_ptr()), Some(offset));
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    pub fn fixed(mut self, offset: usize, size: usize) -> Self {
        self.plan.fixed = Some((offset, size));
        self
    }

    /// Gives the peers of `attachment` these rights to the arena, whose buffers are then
    /// [`ExposedBuffer`]s. Call it once for each attachment: the others have local access only.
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
    /// They may write at any moment, so its buffers are [`ExposedBuffer`]s. A forked child shares its pages, but only
    /// this process allocates: there that fails with [`Forked`](ErrorKind::Forked), and a free leaves the parent's
    /// buffer alone.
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
        ArenaBuilder {
            plan: Plan { is_shared: true, ..self.plan },
            progress: self.progress,
            buffers: PhantomData,
        }
    }

    /// Makes the arena exposed, and names an attachment by its serial number, in place of any earlier naming of it.
    /// With none named, the arena is registered only when another library asks.
    pub(crate) fn exposed_on(mut self, name: Option<(u64, Access)>) -> ArenaBuilder<ExposedBuffer> {
        let _essential = Essential::begin();
        let earlier = if let Audience::Named(names) = &self.plan.audience { &names[..] } else { &[] };
        let others = earlier.iter().copied().filter(|earlier| name.is_none_or(|name| name.0 != earlier.0));
        self.plan.audience = Audience::Named(others.chain(name).collect());
        ArenaBuilder { plan: self.plan, progress: self.progress, buffers: PhantomData }
    }

    pub(crate) fn build_in(self, global: &'static Global) -> Result<Arena<B>, Error> {
        static UNNAMED: AtomicUsize = AtomicUsize::new(1);
        let _essential = Essential::begin();
        let mut plan = self.plan;
        if plan.name.is_empty() {
            plan.name = format!("arena-{}", UNNAMED.fetch_add(1, Relaxed)).into();
        }
        if let Some(problem) = plan.problem(&global.settings) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format_args!("arena {:?} cannot be built: {problem}", plan.name),
            ));
        }
        if let Some((_, size)) = plan.fixed {
            (plan.reserve, plan.limit) = (size, plan.limit.min(size));
        }
        let store = OpenStore::new(global, plan, self.progress.as_deref().unwrap_or(&|_, _| ()))?;
        Ok(Arena { store, buffers: PhantomData })
    }
}

impl<B> Clone for ArenaBuilder<B> {
    fn clone(&self) -> Self {
        Self { plan: self.plan.clone(), progress: self.progress.clone(), buffers: PhantomData }
    }
}

impl<B> fmt::Debug for ArenaBuilder<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ArenaBuilder").field("name", &self.plan.name).finish_non_exhaustive()
    }
}
