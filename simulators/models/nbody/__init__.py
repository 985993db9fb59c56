"""The N-body model: a periodic particle-mesh box, and the light cone through its replicas."""
