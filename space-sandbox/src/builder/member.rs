//! Opens a runtime as a control plane or as a node.

use std::{fs, os::unix::fs::PermissionsExt};

use space_cluster::{Cluster, ControlPlane, ControlSettings, Joining, Requirement};
use space_core::{Error, ErrorKind, Result};
use space_engine::home::HomeSettings;

use super::{
    Member, RuntimeBuilder,
    open::{Home, Opened, node_home_error, settings_to_persist},
};

impl RuntimeBuilder {
    /// One that is in no cluster opens as a single host.
    pub(super) async fn open_member(mut self, home: Home) -> Result<Opened> {
        let Some(member) = self.member.take() else { return self.open_single_host(home).await };
        if home.stored.settings.membership.is_none() && !home.stored.is_new() {
            let message =
                format!("{} is the home of a runtime that is in no cluster", home.path.display());
            return Err(Error::new(ErrorKind::Conflict, message)
                .with_remedy("use a new home, and move sandboxes with `push` and `pull`"));
        }
        match member {
            Member::Control(cluster) => self.open_control_plane(cluster, home).await,
            Member::Node(cluster, name) => self.open_node(cluster, &name, home).await,
        }
    }

    async fn open_control_plane(self, cluster: Cluster, home: Home) -> Result<Opened> {
        if home.stored.settings.membership.is_some() {
            return Err(node_home_error(&home.path));
        }
        // It runs no VM, so what it was told to require is for its nodes.
        let required = Requirement { level: self.required_isolation, walls: self.required_walls };
        let settings =
            ControlSettings { home: home.path, home_lock: home.lock, notes: self.notes, required };
        Ok((ControlPlane::open(cluster, settings).await?, None))
    }

    async fn open_node(mut self, cluster: Cluster, name: &str, home: Home) -> Result<Opened> {
        let Home { path, lock, state, stored } = home;
        let name = name.parse()?;
        // Kubernetes creates the directory world-readable, so restrict it.
        fs::set_permissions(&path, PermissionsExt::from_mode(0o700))?;
        let earlier = stored.settings.membership.clone();
        let joining =
            Joining::connect(cluster, &name, earlier.clone().map(|(_, node)| node)).await?;
        if earlier.is_some_and(|earlier| earlier != joining.membership()) {
            return Err(node_home_error(&path));
        }

        self.hooks.lease = Some(joining.lease());
        self.notes.get_or_insert_with(|| joining.notes());
        let settings = self.engine_settings(path, lock, &stored).await?;
        let kept = HomeSettings {
            membership: Some(joining.membership()),
            ..settings_to_persist(&settings)
        };
        let network = settings.network.clone();
        let node = joining.open(settings).await?;
        stored.update(&*state, kept).await?;
        Ok((node, Some(network)))
    }
}
