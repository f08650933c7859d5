//! Constructs the engine's components and wires them together. Nothing is read or started here.

use std::sync::Arc;

use space_core::Result;

use super::{Engine, Extensions, Settings};
use crate::{
    capacity::Capacity,
    checkpoints::{Catalog, Checkpoints},
    creation::Creator,
    disk::{CacheKeeper, DiskWatch, Reclaimer},
    guest_services::InternalHost,
    handoff::Handoffs,
    history::History,
    home::PROGRAMS,
    lifecycle::Lifecycle,
    masks::MaskRegistry,
    metadata::{Foundation, Metadata, Sources},
    move_keys::MoveKeys,
    network::Gates,
    pools::Pools,
    sandboxes::{self, HostRecords, Sandboxes},
    saving::Saver,
    sessions::Sessions,
    templates::Templates,
    transfer::Transfers,
    upkeep::Upkeep,
    vm::{Vms, WarmMemory},
    volumes::Volumes,
    work::Work,
    workspaces::{Checkouts, Workspaces},
};

/// Makes a struct whose plain fields are clones of the variables that have their names.
macro_rules! part {
    ($part:path { $($shared:ident),* $(; $($field:ident: $value:expr),*)? $(,)? }) => {{
        use $part as Part;
        Part { $($shared: $shared.clone(),)* $($($field: $value),*)? }
    }};
}

pub(super) fn assemble(
    settings: Settings,
    foundation: &Foundation,
    catalog: Arc<Catalog>,
    extensions: Extensions,
) -> Result<Engine> {
    let Foundation { tasks, documents, access, quotas } = foundation;
    let Settings { home, isolation, storage, network, budgets, .. } = settings;
    let questions = &network.questions;

    let sandboxes = Sandboxes::new(part!(sandboxes::Parts {
        access, catalog, questions, tasks;
        store: extensions.records, host_name: extensions.host_name, home_lock: settings.home_lock
    }));
    let sources = Sources {
        records: Arc::new(part!(HostRecords { sandboxes; all_hosts: extensions.all_records })),
        checkpoints: extensions.checkpoints.clone(),
        audit: extensions.audit,
        notes: settings.notes,
    };
    let only_key = extensions.only_key.as_ref().map(|key| String::from_utf8_lossy(key.expose()));
    let metadata = Metadata::new(foundation, sources, only_key.as_deref())?;
    let Metadata { library, notes, checkpoints: directory, .. } = &*metadata;

    // VMs, and what is saved of them.
    let volumes = Arc::new(Volumes::new(&home, storage, extensions.volumes));
    let warm = Arc::<WarmMemory>::default();
    let vms = Arc::new(part!(Vms {
        isolation, volumes, tasks, warm;
        gateway: network.gateway.clone(), guest_timeout: settings.guest_timeout,
        disk_rate: settings.disk_rate, guest_services: Default::default(), processors: Default::default()
    }));
    let masks = MaskRegistry::new(documents);
    let checkpoints = Arc::new(
        part!(Checkpoints { catalog, volumes, vms, masks; store: extensions.checkpoints }),
    );
    let saver = Arc::new(part!(Saver { checkpoints, sandboxes, vms }));

    // What sandboxes use, and their lifecycle.
    let gates = Arc::new(part!(Gates {
        sandboxes, access, masks, questions, tasks;
        config: network.clone(), approver: settings.approver
    }));
    let capacity = Arc::new(Capacity::new(
        budgets,
        isolation.clone(),
        extensions.share,
        sandboxes.clone(),
        quotas.clone(),
        tasks.clone(),
    ));
    let workspaces = Workspaces::new(
        &home,
        extensions.repositories,
        documents,
        metadata.sandboxes.clone(),
        tasks.clone(),
    );
    let checkouts = Arc::new(part!(Checkouts { workspaces, sandboxes, tasks }));
    let internal_host = Arc::new(part!(InternalHost { checkouts, notes }));
    vms.guest_services.get_or_init(|| Arc::downgrade(&internal_host) as _);
    let lifecycle = Arc::new(part!(Lifecycle {
        sandboxes,
        vms,
        checkpoints,
        saver,
        capacity,
        checkouts,
        gates,
        tasks
    }));

    // Where new sandboxes come from.
    let templates = Arc::new(
        part!(Templates { library, vms, checkpoints, capacity, gates, tasks; making: Default::default() }),
    );
    let pools = Pools::new(settings.planner, templates.clone(), documents);
    let cache = Arc::new(part!(CacheKeeper {
        sandboxes, catalog, templates, pools;
        limit: settings.cache_limit, programs: home.join(PROGRAMS), cache: volumes.cache.clone()
    }));
    let reclaimer = Arc::new(part!(Reclaimer {
        cache, volumes, catalog, sandboxes, tasks, warm;
        budget: budgets.disk, fits_until: tokio::time::Instant::now().into()
    }));
    let transfers = Arc::new(part!(Transfers {
        sandboxes, lifecycle, saver, checkpoints, tasks;
        keys: MoveKeys::new(&home, extensions.move_key), disk_budget: budgets.disk,
        receiving: Default::default()
    }));
    let creator = Arc::new(part!(Creator {
        sandboxes, access, gates, capacity, lifecycle, saver, checkpoints, directory, checkouts,
        templates, pools, transfers, reclaimer, cache, tasks;
        creating: Default::default(), overflow: extensions.overflow
    }));

    Ok(part!(Engine {
        tasks, sandboxes, lifecycle, pools, workspaces, home, metadata, vms, gates, templates,
        creator, transfers, cache;
        disk_watch: DiskWatch::new(vms.clone(), sandboxes.clone()),
        upkeep: Arc::new(part!(Upkeep {
            sandboxes, lifecycle, saver, checkpoints, checkouts, reclaimer, network, tasks, pools;
            memory_watch: Default::default()
        })),
        history: part!(History {
            sandboxes, lifecycle, saver, checkpoints, directory, capacity, reclaimer
        }),
        handoffs: part!(Handoffs { sandboxes, access, creator }),
        sessions: part!(Sessions { sandboxes, lifecycle }),
        work: part!(Work { sandboxes, lifecycle, checkouts, workspaces, tasks }),
        _internal_host: internal_host,
        closing: Default::default()
    }))
}
