"""The SMO solver, and the SVM formulations that reduce to its dual problem."""
