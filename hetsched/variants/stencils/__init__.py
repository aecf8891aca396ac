"""Stencils from formulas: reading them, their forms, and the models that rank those."""
