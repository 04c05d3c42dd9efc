//! The attributes of hwloc's I/O objects.

use hwlocality::object::TopologyObject as Object;
use hwlocality::object::attributes::{ObjectAttributes, PCIDeviceAttributes};
use hwlocality::object::types::OSDeviceType;

pub fn name(object: &Object) -> String {
    object.name().unwrap_or_default().to_string_lossy().into()
}

pub fn os_device_type(object: &Object) -> Option<OSDeviceType> {
    let ObjectAttributes::OSDevice(device) = object.attributes()? else { return None };
    Some(device.device_type())
}

pub fn pci(object: &Object) -> Option<&PCIDeviceAttributes> {
    if let ObjectAttributes::PCIDevice(pci) = object.attributes()? { Some(pci) } else { None }
}

pub fn address(pci: &PCIDeviceAttributes) -> String {
    format!(
        "{:04x}:{:02x}:{:02x}.{:x}",
        pci.domain(),
        pci.bus_id(),
        pci.bus_device(),
        pci.function()
    )
}
