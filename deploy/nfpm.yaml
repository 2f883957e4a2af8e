# scripts/package runs nfpm in a folder that holds the built files and a link to deploy/.
name: srpd
arch: ${SRPD_ARCH}
version: ${SRPD_VERSION}
version_schema: none
section: admin
maintainer: The srpd project
description: |
  Userspace SRP initiator
  Logs in to SCSI RDMA Protocol targets and serves their LUNs as block devices,
  with discovery and multipath built in.
umask: 0o022

contents:
  - { src: srpd, dst: /usr/bin/srpd }
  - { src: ../bin/srpd, dst: /usr/sbin/fence_srpd, type: symlink }
  - { src: deploy/unmount, dst: /usr/libexec/srpd/unmount }
  - { src: deploy/root/files, dst: /usr/libexec/srpd/root/files }
  - { src: deploy/root/modules, dst: /usr/libexec/srpd/root/modules }
  - { src: deploy/root/rebuild, dst: /usr/libexec/srpd/root/rebuild }
  - { src: deploy/root/start, dst: /usr/libexec/srpd/root/start }
  - { src: deploy/root/dracut-module, dst: /usr/lib/dracut/modules.d/95srpd/module-setup.sh }
  - { src: deploy/root/*.sh, dst: /usr/lib/dracut/modules.d/95srpd/ }
  - { src: deploy/root/initramfs-hook, dst: /usr/share/initramfs-tools/hooks/srpd, packager: deb }
  - { src: deploy/root/initramfs-script, dst: /usr/share/initramfs-tools/scripts/init-premount/srpd, packager: deb }
  - { src: deploy/srpd.service, dst: /usr/lib/systemd/system/srpd.service }
  - { src: deploy/srpd-unmount.service, dst: /usr/lib/systemd/system/srpd-unmount.service }
  - { src: deploy/srpd-release.service, dst: /usr/lib/systemd/system/srpd-release.service }
  - { src: deploy/srpd-wait.service, dst: /usr/lib/systemd/system/srpd-wait.service }
  - { src: deploy/srpd-wait@.service, dst: /usr/lib/systemd/system/srpd-wait@.service }
  - { src: deploy/modules-load.conf, dst: /usr/lib/modules-load.d/srpd.conf }
  - { src: deploy/59-srpd.rules, dst: /usr/lib/udev/rules.d/59-srpd.rules }
  - { src: deploy/srpd.toml, dst: /etc/srpd/srpd.toml, type: config|noreplace }
  - { dst: /etc/srpd/conf.d, type: dir }
  - { src: deploy/fence_srpd_check, dst: /usr/share/srpd/fence_srpd_check }
  - { src: deploy/alerts.yml, dst: /usr/share/srpd/alerts.yml }
  - { src: deploy/grafana.json, dst: /usr/share/srpd/grafana.json }
  - { src: docs/*, dst: /usr/share/doc/srpd/ }
  - { src: NOTICES, dst: /usr/share/doc/srpd/NOTICES }
  - { src: man/*.5.gz, dst: /usr/share/man/man5/ }
  - { src: man/*.8.gz, dst: /usr/share/man/man8/ }
  - { src: srpd.bash, dst: /usr/share/bash-completion/completions/srpd }
  - { src: srpd.fish, dst: /usr/share/fish/vendor_completions.d/srpd.fish }
  - { src: srpd.zsh, dst: /usr/share/zsh/vendor-completions/_srpd, packager: deb }
  - { src: srpd.zsh, dst: /usr/share/zsh/site-functions/_srpd, packager: rpm }

scripts:
  postinstall: deploy/scripts/postinstall
  preremove: deploy/scripts/preremove
  postremove: deploy/scripts/postremove

overrides:
  deb:
    depends:
      - libc6 (>= ${SRPD_GLIBC})
      - libibverbs1
      - librdmacm1
      - libibumad3
      - ibverbs-providers
      - kmod
  rpm:
    depends:
      - glibc >= ${SRPD_GLIBC}
      - libibverbs
      - librdmacm
      - libibumad
      - kmod
      - util-linux
