//! The libfabric device, with real transfers over loopback.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_heap::libfabric::{Domain, survey::Survey};
use rdma_heap::{
    Access, Arena, Attachment, Descriptor, Device, ErrorKind, RdmaHeap, RegistrationCache, RemoteKey, Source,
    attach,
};
use rdma_heap_device_tests::fabric::{Side, ffi::*};
use rdma_heap_device_tests::turn;
use rdma_heap_test_support::{MIB, assert_error, in_fork};

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();

/// Past the sizes that providers copy into a message of their own.
const LEN: usize = MIB + 3;

/// Virtual or offset addresses, with the provider's or the caller's keys. `tcp` has only two of the four.
const MODES: [(&str, c_int); 5] = [
    ("tcp", 0),
    ("tcp", FI_MR_BASIC),
    ("sockets", FI_MR_VIRT_ADDR),
    ("sockets", FI_MR_PROV_KEY),
    ("sockets", FI_MR_VIRT_ADDR | FI_MR_PROV_KEY),
];

fn tcp() -> Arc<Side> {
    Side::open("tcp", "127.0.0.1", 0)
}

fn attached(side: Arc<Side>) -> (Arc<Side>, Attachment<Domain>) {
    let attachment = attach(side.device().unwrap()).unwrap();
    (side, attachment)
}

fn message() -> Vec<u8> {
    (0..LEN).map(|index| (index % 251) as u8).collect()
}

#[test]
fn writes_and_reads_reach_the_right_bytes_in_every_mode() {
    let _turn = turn();
    for (provider, mode) in MODES {
        let [(near, here), (far, there)] =
            [(); 2].map(|()| attached(Side::open(provider, "127.0.0.1", mode)));
        let arena =
            Arena::builder().expose(&there, Access::REMOTE_READ | Access::REMOTE_WRITE).build().unwrap();
        let target = arena.alloc_zeroed(2 * LEN).unwrap();
        let remote = target.descriptor(&there).unwrap().slice(777, LEN as u64).unwrap();
        let is_virtual = remote.address == target.source(&there, ..).unwrap().addr() + 777;
        assert_eq!(is_virtual, mode & (FI_MR_VIRT_ADDR | FI_MR_BASIC) != 0);

        let (sent, mut back) = (message(), vec![0; LEN]);
        assert!(near.write(here.locate(&sent).unwrap(), &far, remote), "mode {mode:#x}");
        target.copy_out(777, &mut back).unwrap();
        assert!(back == sent, "mode {mode:#x}");
        back.fill(0);
        assert!(near.read(here.locate_mut(&mut back).unwrap(), &far, remote), "mode {mode:#x}");
        assert!(back == sent, "mode {mode:#x}");
    }
}

/// What a peer would try if it learnt the key of memory that it was not given.
fn guess_descriptor<K: RemoteKey + Copy>(source: Source<'_, K>) -> Descriptor<K::Rkey> {
    source.key().describe(source.addr(), source.len() as u64)
}

#[test]
fn a_vec_is_sent_but_peers_cannot_reach_it() {
    let _turn = turn();
    let ((near, here), (far, there)) = (attached(tcp()), attached(tcp()));
    let (sent, mut received, mut stolen) = (message(), vec![0; LEN], vec![0u8; 64]);
    assert!(near.send(here.locate(&sent).unwrap(), &far, there.locate_mut(&mut received).unwrap()));

    let remote = guess_descriptor(there.locate(&received[..64]).unwrap());
    assert!(!near.read(here.locate_mut(&mut stolen).unwrap(), &far, remote));
    assert!(!near.write(here.locate(&stolen).unwrap(), &far, remote));
    assert!(received == sent && stolen == [0; 64]);
}

#[test]
fn a_key_gives_only_its_rights_and_ends_with_its_arena() {
    let _turn = turn();
    let ((near, here), (far, there)) = (attached(tcp()), attached(tcp()));
    let arena = Arena::builder().expose(&there, Access::REMOTE_READ).build().unwrap();
    let (target, mut local) = (arena.alloc_zeroed(64).unwrap(), vec![1u8; 64]);
    let remote = target.descriptor(&there).unwrap();
    let mut reads = |from| near.read(here.locate_mut(&mut local).unwrap(), &far, from);
    assert!(reads(remote));
    assert!(!reads(Descriptor { rkey: remote.rkey ^ 1, ..remote }));
    assert!(!near.write(here.locate(&message()[..64]).unwrap(), &far, remote));
    drop((target, arena));
    rdma_heap::trim();
    assert!(!reads(remote));
}

#[test]
fn a_grant_gives_only_its_bytes_and_its_rights_until_it_is_revoked() {
    let _turn = turn();
    let ((near, here), (far, there)) = (attached(tcp()), attached(tcp()));
    let (grant, mut local) = (there.grant(message(), Access::REMOTE_READ).unwrap(), vec![0u8; LEN]);
    let remote = grant.descriptor();
    assert!(near.read(here.locate_mut(&mut local).unwrap(), &far, remote) && local == message());
    let mut reads = |from| near.read(here.locate_mut(&mut local[..64]).unwrap(), &far, from);
    let (start, end) = (remote.slice(0, 64).unwrap(), remote.slice(LEN as u64 - 64, 64).unwrap());
    assert!(reads(end) && !reads(Descriptor { address: end.address + 1, ..end }));
    assert!(!near.write(here.locate(&vec![0u8; 64]).unwrap(), &far, start));
    assert!(reads(start) && grant.revoke().unwrap() == message() && !reads(start));
}

#[test]
fn an_offset_into_foreign_memory_counts_from_the_bytes_exposed() {
    let _turn = turn();
    let ((near, here), (far, there)) = (attached(tcp()), attached(tcp()));
    let (cache, mut local) = (RegistrationCache::new(&there).unwrap(), vec![0u8; 7]);
    let text = &b"not the heap's, and read-only"[8..];
    // SAFETY: a literal keeps its pages for ever, and the peer only reads it.
    let held = unsafe { cache.register_raw(text.as_ptr(), text.len(), Access::REMOTE_READ) }.unwrap();
    let remote = held.descriptor().unwrap().slice(0, 7).unwrap();
    assert!(near.read(here.locate_mut(&mut local).unwrap(), &far, remote));
    assert_eq!((remote.address, &local[..]), (0, &b"heap's,"[..]));
    drop(held);
    assert!(!near.read(here.locate_mut(&mut local).unwrap(), &far, remote));
}

#[test]
fn rights_that_rendezvous_would_add_must_be_accepted() {
    let _turn = turn();
    let [near, far] = [(); 2].map(|()| Side::open("tcp;ofi_rxm", "127.0.0.1", FI_MR_BASIC | FI_MR_LOCAL));
    let phrases = ["would let peers read memory", "with_implied_rights"];
    assert_error(attach(near.device().unwrap()), ErrorKind::Unsupported, &phrases);

    // SAFETY: we are the only peer.
    let [here, there] =
        [&near, &far].map(|side| attach(unsafe { side.device().unwrap().with_implied_rights() }).unwrap());
    let (sent, mut received) = (message(), vec![0; LEN]);
    assert!(near.send(here.locate(&sent).unwrap(), &far, there.locate_mut(&mut received).unwrap()));
    assert!(received == sent);
    // The refusal was not idle.
    received.fill(0);
    assert!(far.read(
        there.locate_mut(&mut received).unwrap(),
        &near,
        guess_descriptor(here.locate(&sent).unwrap())
    ));
    assert!(received == sent);
}

#[test]
fn a_rendezvous_that_would_send_the_wrong_bytes_is_refused() {
    let side = Side::open("tcp;ofi_rxm", "127.0.0.1", FI_MR_LOCAL);
    assert_error(side.device(), ErrorKind::Unsupported, &["FI_MR_LOCAL without FI_MR_VIRT_ADDR"]);
}

#[test]
fn keys_of_our_choosing_fit_their_size_and_never_collide() {
    let (side, memory) = (tcp(), [0u8; 8]);
    let device = side.device_described(|domain| domain.mr_key_size = 1).unwrap();
    // SAFETY: the memory outlives the registrations.
    let register = || unsafe { device.register(NonNull::from(&memory[..]), Access::REMOTE_READ) };
    let held: Vec<_> = (0..2000).filter_map(|_| register().ok()).collect();
    let mut keys: Vec<_> = held.iter().map(|(key, _)| key.rkey()).collect();
    keys.sort_unstable();
    assert!(keys.into_iter().eq(0..255));
    assert!(register().unwrap_err().to_string().contains("No key is free"));
    // SAFETY: they came from this device.
    held.into_iter().for_each(|(_, region)| unsafe { device.deregister(region) }.unwrap());
}

#[test]
fn one_domain_attached_twice_is_registered_once_and_outlives_its_registrations() {
    let _turn = turn();
    let ((side, first), data) = (attached(tcp()), message());
    let second = attach(side.device().unwrap()).unwrap();
    assert_eq!(first.locate(&data).unwrap().key(), second.locate(&data).unwrap().key());
    let weak = Arc::downgrade(&side);
    drop((side, first));
    assert_eq!(weak.strong_count(), 1);
    second.detach().unwrap();
    assert_eq!(weak.strong_count(), 0);
}

#[test]
fn a_mode_that_we_cannot_serve_is_refused_by_name() {
    let edits: [(fn(&mut DomainAttr), _); 6] = [
        (|domain| domain.mr_mode = FI_MR_RAW, "FI_MR_RAW"),
        (|domain| domain.mr_mode = FI_MR_MMU_NOTIFY, "FI_MR_MMU_NOTIFY"),
        (|domain| domain.mr_mode = 1 << 20 | FI_MR_LOCAL, "mr_mode 0x100000"),
        (|domain| domain.mr_key_size = 16, "keys of 16 bytes"),
        (|domain| domain.threading = FI_THREAD_DOMAIN, "FI_THREAD_DOMAIN"),
        (|domain| domain.control_progress = FI_PROGRESS_CONTROL_UNIFIED, "FI_PROGRESS_CONTROL_UNIFIED"),
    ];
    for (edit, name) in edits {
        assert_error(tcp().device_described(edit), ErrorKind::Unsupported, &["libfabric tcp", name]);
    }
}

#[test]
fn a_null_or_mistaken_pointer_is_refused() {
    let (device, mut other_object) = (tcp().device().unwrap(), [1usize; 8]);
    for (domain, phrase) in [
        (ptr::null_mut(), "not a fid_domain"),
        (other_object.as_mut_ptr().cast(), "not a fid_domain"),
        (device.as_raw(), "fi_info"),
    ] {
        // SAFETY: each is null or readable.
        assert_error(
            unsafe { Domain::from_raw(domain, ptr::null(), ()) },
            ErrorKind::InvalidInput,
            &[phrase],
        );
    }
}

#[test]
fn a_forked_child_neither_uses_nor_closes_its_parents_domain() {
    let (_turn, side) = (turn(), tcp());
    let inherited = side.device().unwrap();
    let status = in_fork(|| {
        assert_error(attach(inherited), ErrorKind::Forked, &[]);
        assert_eq!(Arc::strong_count(&side), 2);
    });
    assert_eq!(status, 0);
}

#[test]
fn the_survey_lists_each_provider_once_and_knows_sockets() {
    let mut survey = Survey::take().unwrap();
    assert!(survey.version >= (1, 5));
    survey.providers.retain(|provider| provider.name == "tcp");
    let [tcp] = &survey.providers[..] else { panic!("{survey:?}") };
    assert_eq!(tcp.domains.iter().filter(|name| *name == "lo").count(), 1);
    for (name, is_sockets) in
        [("tcp;ofi_rxm", true), ("sockets", true), ("verbs;ofi_rxm", false), ("efa", false)]
    {
        survey.providers[0].name = name.into();
        assert_eq!(survey.first_choice_is_sockets(), is_sockets.then_some(name));
    }
}
